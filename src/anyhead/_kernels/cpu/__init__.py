"""The family in PyTorch operations."""
