"""Talks to this machine: Slurm's commands, processes, and files that several hosts share."""
