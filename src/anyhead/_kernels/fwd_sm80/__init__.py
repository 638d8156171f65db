"""The forward pass on NVIDIA's cards from sm_70 to sm_89, and on sm_12x. Families: mma, turing and tile."""
