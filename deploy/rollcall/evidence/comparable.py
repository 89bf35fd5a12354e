"""Whether two runs differ in nothing but the arm: in code, lock, packages, workload and topology."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from rollcall.checks import gate_needs
from rollcall.checks.gate_needs import FOLLOWS, HELD_OUT, scorer, without
from rollcall.evidence.run import Run
from rollcall.sweep.axes import flatten
from rollcall.sweep.edits import LENGTHS
from rollcall.sweep.select import shown


def differences(one: Run, other: Run, arm: Collection[str]) -> list[str]:
    """Words each difference as `name: one's value against the other's`."""
    ours, theirs = (_identity(run, arm) for run in (one, other))
    return [
        f"{name}: {_text(ours.get(name))} against {_text(theirs.get(name))}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def reward_of(run: Run, scores: str) -> tuple[str, Any]:
    """Gives the name of what gave the run's `scores`, and a hash of its code."""
    known = run.spec.provenance
    return scorer(run.settings, scores), (scores == HELD_OUT and known.get("eval_reward")) or known.get("reward")


def different_rewards(one: Run, other: Run, scores: str) -> str:
    """Returns nothing where one reward gave both runs' `scores`."""
    (ours, our_code), (theirs, their_code) = reward_of(one, scores), reward_of(other, scores)
    if ours != theirs:
        return f"{ours} against {theirs}"
    # Only the held-out scorer has a hash of its own. That of all a job's code is compared in `differences`.
    has_own_hash = scores == HELD_OUT and all("eval_reward" in run.spec.provenance for run in (one, other))
    return f"two versions of {ours}" if has_own_hash and our_code != their_code else ""


def differing_settings(one: Run, other: Run) -> list[str]:
    ours, theirs = without(_own_paths(one), ()), without(_own_paths(other), ())
    for name, content in _contents(one).items():
        if content and content == _contents(other).get(name):
            ours[f"{name}.path"] = theirs[f"{name}.path"] = content
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return [name for name in names if not any(name in FOLLOWS.get(leader, ()) for leader in names)]


def settings_outside(run: Run, arm: Collection[str]) -> dict[str, Any]:
    """A path counts by its content where that is known, since it may point into a snapshot."""
    hashed = {f"{name}.path" for name, content in _contents(run).items() if content}
    settings = {name: value for name, value in _own_paths(run).items() if name not in hashed}
    of_data = {name: content for name, content in _contents(run).items() if name.startswith(("data", "eval."))}
    contents = {f"{name} content": content for name, content in of_data.items()}
    return gate_needs.settings_outside(settings | contents, arm)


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
        "start": _start(run, arm),
    }
    packages = _mapping(manifest.get("packages")).items()
    identity |= {f"package {re.sub(r'[-_.]+', '-', name).lower()}": version for name, version in packages}
    return settings_outside(run, arm) | without(identity, arm)


def _start(run: Run, arm: Collection[str]) -> str:
    """Words where the run's training began. Continued runs agree if the same edit came at the same step."""
    words = []
    for link in run.lineage:
        if link.how in ("branched", "chained"):
            words.append(f"the model of {link.job}" if link.how == "chained" else f"step {link.step} of {link.job}")
        elif link.how == "continued" or (set(link.settings) - LENGTHS).intersection(arm):
            words.append(f"continued at step {link.step} ({'; '.join(link.changes)})")
    return ", ".join(words) or "the first step"


def _own_paths(run: Run) -> dict[str, Any]:
    """Returns the run's settings with a chat template named by content, since its path may be a snapshot's."""
    template = _contents(run).get("chat-template")
    return run.settings | ({"chat-template": _text(template)} if template else {})


def _contents(run: Run) -> dict[str, Any]:
    return flatten(_mapping(run.spec.provenance.get("contents")))


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Any) -> str:
    text = "none" if value is None else shown(value)
    return text[:12] if re.fullmatch(r"[0-9a-f]{40,}", text) else text
