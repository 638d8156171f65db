"""Tuning tables: their reader and writer, and the shipped ones."""
