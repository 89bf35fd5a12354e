"""Prompts, rewards, advantages and the loop that joins rollout and training."""
