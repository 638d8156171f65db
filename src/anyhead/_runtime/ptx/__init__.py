"""Changes to PTX that Triton has no way to express."""
