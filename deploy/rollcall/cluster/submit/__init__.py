"""Turns jobs into batches and claims them; drives Slurm and the local queue; cancels and retries."""
