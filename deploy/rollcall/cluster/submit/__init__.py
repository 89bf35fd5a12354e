"""Turns jobs into batches and claims them; drives Slurm and the local queue; cancels, retries and checks the site."""
