"""Turns a checkpoint into a Hugging Face model on a login node. Nothing here imports torch."""
