"""Holds what the trainer does otherwise on a GPU, for speed alone."""
