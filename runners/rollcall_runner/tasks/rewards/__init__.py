"""Scores replies."""
