"""Runs on a compute node, outside the container: claims a run folder and supervises the runner."""
