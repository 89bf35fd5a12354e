"""Finds huggingface_hub's folders as it does, without importing it, which would slow every offline command."""

from __future__ import annotations

import os
from pathlib import Path


def hf_home() -> Path:
    default = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return _expanded(os.environ.get("HF_HOME") or default)


def hub_cache() -> Path:
    moved = os.environ.get("HF_HUB_CACHE")
    return _expanded(moved) if moved else hf_home() / "hub"


def _expanded(path: str) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))  # noqa: PTH111 (Path's raises for an unknown user)
