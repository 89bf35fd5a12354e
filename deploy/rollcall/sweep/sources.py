"""Tells a model or data set on disk from one on the Hub."""

from __future__ import annotations

import os
from pathlib import Path

from rollcall.fit.data_files import names_a_file
from rollcall.registry.resolved import HubRepo
from rollcall.spec.lookup import reward_names, setting_of
from rollcall.sweep.axes import Settings


def template_file(settings: Settings) -> str | None:
    name = setting_of(settings, "chat-template")
    return None if name == "none" else name


def user_code(settings: Settings) -> tuple[str, ...]:
    """Returns the names of all that scores, answers or trains on a job's samples: built-in, or `module:name`."""
    others = filter(None, [setting_of(settings, "tools"), setting_of(settings, "loss")])
    return tuple(dict.fromkeys((*_training_scorer(settings), *reward_names(settings), *others)))


def held_out_scorer(settings: Settings) -> tuple[str, ...]:
    common = (own,) if (own := setting_of(settings, "eval.reward")) else _training_scorer(settings)
    sets = (setting_of(settings, "eval.sets") or {"": {}}).values()
    return tuple(name for each in sets for name in ([each["reward"]] if "reward" in each else common))


def _training_scorer(settings: Settings) -> tuple[str, ...]:
    rewards = sorted(setting_of(settings, "rewards") or ()) or [setting_of(settings, "reward")]
    return tuple(filter(None, (*rewards, setting_of(settings, "environment.class"))))


def local_path(root: Path, name: str) -> Path:
    return root / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises for an unknown user)


def hub_model(root: Path, model: str) -> HubRepo | None:
    return None if _is_local(root, model) else HubRepo("model", model)


def hub_dataset(root: Path, path: str) -> HubRepo | None:
    return None if _is_local(root, path) or names_a_file(path) else HubRepo("dataset", path)


def _is_local(root: Path, name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(local_path(root, name))  # noqa: PTH110 (never raises)
