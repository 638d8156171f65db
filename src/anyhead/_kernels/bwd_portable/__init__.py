"""The backward pass, for every GPU. No two programs add to one element, so it is deterministic."""
