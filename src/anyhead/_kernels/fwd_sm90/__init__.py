"""The forward pass on sm_90, for head sizes that are multiples of 8 up to 256. Family: hopper."""
