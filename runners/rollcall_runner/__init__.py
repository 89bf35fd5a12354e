"""Runs a job inside its container: rollout, training and the run folder."""
