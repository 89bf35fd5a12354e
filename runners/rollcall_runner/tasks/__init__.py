"""Gives the model its task: data, chat templates, rewards and environments. Nothing here imports torch."""
