"""Many sequences that each fit one step, as in window attention or attention over frames."""
