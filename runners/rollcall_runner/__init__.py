"""Rollcall inside the container: rollout, training and the run folder."""
