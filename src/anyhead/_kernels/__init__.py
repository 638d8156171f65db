"""The kernel families. Only `cpu` may be imported where there is no Triton."""
