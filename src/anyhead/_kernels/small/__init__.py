"""Kernels that prepare or store attention's inputs."""
