"""Expands entries into jobs, selects among them and gives each its id."""
