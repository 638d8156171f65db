"""Inlines a user's `score_mod` and `mask_mod`."""
