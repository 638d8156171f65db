"""llama.cpp's attention operator, on anyhead's kernels."""
