"""Tells a model or data set on disk from one on the Hub."""

from __future__ import annotations

import os
from pathlib import Path

from rollcall.config.entry import DATA_SOURCES, mappings_at
from rollcall.fit.data_files import names_a_file
from rollcall.registry.resolved import HubRepo
from rollcall.sweep.axes import Settings


def data_sources(settings: Settings) -> dict[tuple[str, ...], str]:
    """The `path` of each data source that a job has, by the source's place in its settings."""
    found = {place: given.get("path") for place in DATA_SOURCES for given in mappings_at(settings, place)}
    return {place: path for place, path in found.items() if path}


def template_file(settings: Settings) -> str | None:
    name = settings.get("chat-template")
    return None if name == "none" else name


def user_code(settings: Settings) -> tuple[str, ...]:
    """The names of all that scores or answers a job's samples: built-in ones, and `module:name`."""
    return tuple(dict.fromkeys((*_training_scorer(settings), *held_out_scorer(settings))))


def held_out_scorer(settings: Settings) -> tuple[str, ...]:
    own = settings.get("eval", {}).get("reward")
    return (own,) if own else _training_scorer(settings)


def _training_scorer(settings: Settings) -> tuple[str, ...]:
    return tuple(filter(None, (settings.get("reward"), settings.get("environment", {}).get("class"))))


def local_path(root: Path, name: str) -> Path:
    return root / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises for an unknown user)


def hub_model(root: Path, model: str) -> HubRepo | None:
    return None if _is_local(root, model) else HubRepo("model", model)


def hub_dataset(root: Path, path: str) -> HubRepo | None:
    return None if _is_local(root, path) or names_a_file(path) else HubRepo("dataset", path)


def _is_local(root: Path, name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(local_path(root, name))  # noqa: PTH110 (never raises)
