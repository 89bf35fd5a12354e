"""Builds the Megatron model, and maps its weights to Hugging Face's."""
