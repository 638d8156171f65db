"""Plans a checked call and runs it."""
