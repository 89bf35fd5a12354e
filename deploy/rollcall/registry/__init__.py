"""Resolves images and Hub models: references, look-ups and the lock file."""
