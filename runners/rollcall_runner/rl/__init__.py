"""Runs the `rl` scenario: the loop, and its stream of samples."""
