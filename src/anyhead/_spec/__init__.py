"""Plain data that every layer shares: calls, problems, plans and K/V formats."""
