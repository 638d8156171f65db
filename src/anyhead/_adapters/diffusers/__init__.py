"""anyhead as an attention backend of the diffusers library."""
