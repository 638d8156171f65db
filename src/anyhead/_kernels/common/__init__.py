"""What the GPU kernels share. Most of its Triton code creates no tensor, so Gluon can call it too."""
