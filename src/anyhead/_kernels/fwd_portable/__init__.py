"""One Triton kernel with three ways to multiply: the mma, turing and tile families."""
