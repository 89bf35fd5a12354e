"""Closes a run folder as a bundle, verifies it, and unpacks one from elsewhere."""
