"""Finds the earlier work that a new job repeats, or can go on from."""
