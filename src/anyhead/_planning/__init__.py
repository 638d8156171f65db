"""Target + Problem → Plan: pure functions over tuning tables, with no tensors and no GPU."""
