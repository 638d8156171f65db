"""Other libraries' conventions, translated into calls of ours."""
