"""Latent attention with many rows, on sm_90. Part of the hopper family."""
