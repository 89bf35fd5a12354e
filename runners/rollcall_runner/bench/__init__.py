"""Serving benchmarks: fixed lengths, replayed sessions, and the user's own script."""
