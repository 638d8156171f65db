"""Joins the partial results of a tile whose keys were split."""
