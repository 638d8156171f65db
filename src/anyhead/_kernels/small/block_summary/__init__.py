"""Passes over a dense mask that tell the attention kernels what to skip."""
