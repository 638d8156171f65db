"""Decodes a segment of a quantised cache into scratch space, where TMA can read it."""
