"""SageAttention's functions, on anyhead's kernels."""
