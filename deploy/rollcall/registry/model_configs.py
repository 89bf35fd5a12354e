"""Finds a model's config.json without its weights: in its folder, a cache, or on the Hub."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from rollcall.registry.resolved import HubRepo, Resolved


def folder_config(folder: Path) -> dict[str, Any] | None:
    try:
        return _parsed((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return None


def hub_config(repo: HubRepo, resolved: Resolved, may_fetch: bool) -> dict[str, Any] | None:
    """Returns a Hub model's config. A fetched one goes into `resolved`, for later offline commands."""
    if not (revision := resolved.revision(repo)):
        return None
    name = f"{repo}@{revision}"
    config = _parsed(resolved.configs.get(name, "")) or folder_config(repo.cache_folder / "snapshots" / revision)
    if config is None and may_fetch:
        from rollcall.registry.hub import fetch_config

        if config := _parsed(fetch_config(repo, revision)):
            resolved.configs[name] = json.dumps(config)
    return config


def _parsed(text: str | bytes) -> dict[str, Any] | None:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None
