"""Argument parsing and printing: one command a file."""
