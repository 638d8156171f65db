"""Writes rows into a cache."""
