"""Building blocks of the warp-specialised kernels, in Gluon."""
