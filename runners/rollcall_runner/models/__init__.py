"""Finds, fetches and reads a model's Hugging Face files."""
