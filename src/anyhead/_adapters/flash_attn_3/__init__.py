"""FlashAttention-3's functions, on anyhead's kernels."""
