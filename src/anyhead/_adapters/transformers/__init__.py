"""anyhead within the transformers library."""
