"""anyhead as an attention backend of vLLM. `plugin` is the way in."""
