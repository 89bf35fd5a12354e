# After `make quick`, which installs the tools: .venv/bin/pre-commit install
repos:
- repo: local
  hooks:
  - id: rollcall-check
    name: rollcall check
    entry: .venv/bin/rollcall check
    language: system
    pass_filenames: false
    always_run: true
    verbose: true
  - id: ruff-check
    name: ruff check
    entry: .venv/bin/ruff check --force-exclude
    language: system
    types: [python]
  - id: ruff-format
    name: ruff format
    entry: .venv/bin/ruff format --force-exclude
    language: system
    types: [python]
