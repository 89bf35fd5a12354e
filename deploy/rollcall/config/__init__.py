"""The project's files: YAML with line numbers, JSON Schemas and typed entries."""
