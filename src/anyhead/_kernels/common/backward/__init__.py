"""What the backward kernels share."""
