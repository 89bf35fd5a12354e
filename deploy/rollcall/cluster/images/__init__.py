"""Imports images, builds their overlays, and fills the caches that jobs start from."""
