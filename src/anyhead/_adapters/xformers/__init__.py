"""The attention of xformers, on anyhead's kernels."""
