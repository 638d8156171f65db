"""The backward pass on sm_90."""
