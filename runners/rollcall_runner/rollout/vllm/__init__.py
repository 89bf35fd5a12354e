"""Generates with vLLM's server, directly or behind a router."""
