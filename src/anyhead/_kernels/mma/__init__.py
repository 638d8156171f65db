"""The portable Triton family."""
