"""flash-attn's functions, on anyhead's kernels."""
