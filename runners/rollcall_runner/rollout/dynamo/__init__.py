"""Generates through NVIDIA Dynamo."""
