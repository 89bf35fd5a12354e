"""Benchmarks serving with fixed lengths, replayed sessions or the user's own script."""
