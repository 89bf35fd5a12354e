"""Rollcall on the login node: configs, checks and submission."""
