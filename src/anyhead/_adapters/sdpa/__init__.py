"""PyTorch's `scaled_dot_product_attention`, on anyhead's kernels."""
