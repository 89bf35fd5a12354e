"""From entries to jobs: expansion, selection and ids."""
