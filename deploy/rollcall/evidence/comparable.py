"""Whether two runs differ in nothing but the arm: in code, lock, packages, workload and topology."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from rollcall.evidence.run import Run
from rollcall.sweep.axes import flatten
from rollcall.sweep.select import shown

_WITHOUT_EFFECT = ("fixed-samples",)
# What changes with a setting, and so belongs to an arm that sets it.
_FOLLOWS = {
    "reward": ("reward code",),
    "logp": ("logp-strict",),
    "data.path": ("data content", "data.revision"),
    "eval.data.path": ("eval.data content", "eval.data.revision"),
    "model": ("model content",),
    "image": ("image content", "python", "package"),
}


def differences(one: Run, other: Run, arm: Collection[str]) -> list[str]:
    """Each as `name: one's value against the other's`."""
    ours, theirs = (_identity(run, arm) for run in (one, other))
    return [
        f"{name}: {_text(ours.get(name))} against {_text(theirs.get(name))}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def differing_settings(one: Run, other: Run) -> list[str]:
    ours, theirs = _without(one.settings, ()), _without(other.settings, ())
    for name, content in _contents(one).items():
        if content and content == _contents(other).get(name):
            ours[f"{name}.path"] = theirs[f"{name}.path"] = content
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return [name for name in names if not any(name in _FOLLOWS.get(leader, ()) for leader in names)]


def settings_outside(run: Run, arm: Collection[str]) -> dict[str, Any]:
    """A path counts by its content where that is known, since it may point into a snapshot."""
    hashed = {f"{name}.path" for name, content in _contents(run).items() if content}
    settings = {name: value for name, value in run.settings.items() if name not in hashed}
    samples = settings.get("prompts-per-step", 0) * settings.get("samples-per-prompt", 0)
    if {"prompts-per-step", "samples-per-prompt"} & set(arm) and settings.get("global-batch-size") == samples:
        settings.pop("global-batch-size")
    contents = {f"{name} content": content for name, content in _contents(run).items() if name.endswith("data")}
    return _without(settings | contents, arm)


def _identity(run: Run, arm: Collection[str]) -> dict[str, Any]:
    """The commit, the paths, the host and the time are left out: the same code is the same code."""
    spec, known, manifest, contents = run.spec, run.spec.provenance, run.manifest or {}, _contents(run)
    hardware = _mapping(manifest.get("hardware"))
    identity = {
        "scenario": spec.scenario,
        "model": None if contents.get("model") else spec.model,
        "model content": contents.get("model"),
        "precision": spec.precision,
        "framework": spec.framework,
        "image content": contents.get("image"),
        "Rollcall's code": known.get("kit"),
        "reward code": known.get("reward"),
        "lock": known.get("lock") if spec.image else None,
        "nodes": None if "gpus" in arm else spec.nodes,
        "device": hardware.get("gpu" if spec.gpus else "cpu"),
        "python": manifest.get("python"),
    }
    packages = _mapping(manifest.get("packages")).items()
    identity |= {f"package {re.sub(r'[-_.]+', '-', name).lower()}": version for name, version in packages}
    return settings_outside(run, arm) | _without(identity, arm)


def _without(values: dict[str, Any], arm: Collection[str]) -> dict[str, Any]:
    dropped = {*arm, *_WITHOUT_EFFECT, *(follower for name in arm for follower in _FOLLOWS.get(name, ()))}
    below = tuple(name + separator for name in dropped for separator in "." + " " * (name == "package"))
    return {name: value for name, value in values.items() if name not in dropped and not name.startswith(below)}


def _contents(run: Run) -> dict[str, Any]:
    return flatten(_mapping(run.spec.provenance.get("contents")))


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Any) -> str:
    text = "none" if value is None else shown(value)
    return text[:12] if re.fullmatch(r"[0-9a-f]{40,}", text) else text
