"""The forward pass on sm_90 for latent attention: wide heads whose V lies within K. Family: hopper."""
