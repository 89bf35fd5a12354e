"""Reads the project's files: it parses YAML with line numbers, validates it and gives typed entries."""
