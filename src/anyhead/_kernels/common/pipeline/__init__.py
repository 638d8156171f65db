"""Stages of shared memory that are filled ahead of their use: one type for TMA, and one for cp.async."""
