"""The public functions: each checks its arguments once and describes them as a Call."""
