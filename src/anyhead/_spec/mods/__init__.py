"""A user's `score_mod` and `mask_mod`, as plain data: a graph of operations on single numbers."""
