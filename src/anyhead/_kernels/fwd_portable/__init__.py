"""The forward pass for every call on every GPU, in plain Triton. Families: mma, turing and tile."""
