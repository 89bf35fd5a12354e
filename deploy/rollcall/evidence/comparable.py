"""Checks that two runs differ only in their arm, and not in code, lock, packages, workload or topology."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from rollcall.checks import gate_needs
from rollcall.checks.gate_needs import CODE, FOLLOWS, HELD_OUT, scorer, without
from rollcall.config.entry import ENTRY_AXES
from rollcall.evidence.run import Run
from rollcall.spec.pins import canonical
from rollcall.sweep.axes import flatten
from rollcall.sweep.edits import LENGTHS
from rollcall.sweep.identity import implied_settings
from rollcall.sweep.select import shown

_INPUTS = ("data", "eval.", *ENTRY_AXES)


def differences(one: Run, other: Run, arm: Collection[str]) -> list[str]:
    """Words each difference as `name: one's value against the other's`."""
    ours, theirs = (_identity(run, arm) for run in (one, other))
    return [
        f"{name}: {_text(ours.get(name))} against {_text(theirs.get(name))}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def allowed_differences(one: Run, other: Run, arm: Collection[str]) -> list[str]:
    """Words what differs only since the arm has another image, other code or another start."""
    strict = [name for name in arm if name not in (CODE, "image", "start")]
    refused = differences(one, other, arm)
    found = [text for text in differences(one, other, strict) if text not in refused]
    if found and CODE in arm:
        commits = [_mapping(run.spec.provenance.get("git")).get("commit") for run in (one, other)]
        found += [f"commit: {_text(commits[0])} against {_text(commits[1])}"] * (commits[0] != commits[1])
        found = [f"{name} changed" for name in changed_modules(one, other)] + found
    return found


def changed_modules(one: Run, other: Run) -> list[str]:
    """Names the user's own Python files that differ."""
    ours, theirs = (_mapping(_mapping(run.spec.provenance.get("identity")).get("files")) for run in (one, other))
    return sorted(name for name in ours | theirs if name.endswith(".py") and ours.get(name) != theirs.get(name))


def reward_of(run: Run, scores: str) -> tuple[str, Any]:
    """Gives the name of what gave the run's `scores`, and a hash of its code."""
    known = run.spec.provenance
    return scorer(run.settings, scores), (scores == HELD_OUT and known.get("eval_reward")) or known.get("reward")


def different_rewards(one: Run, other: Run, scores: str, arm: Collection[str] = ()) -> str:
    """Says how the rewards behind two runs' `scores` differ. The text is empty if they are the same."""
    (ours, our_code), (theirs, their_code) = reward_of(one, scores), reward_of(other, scores)
    if ours != theirs:
        return f"{ours} against {theirs}"
    # Only the held-out scorer has a hash of its own. That of all a job's code is compared in `differences`,
    # unless the arm lets it differ.
    has_own_hash = scores == HELD_OUT and all("eval_reward" in run.spec.provenance for run in (one, other))
    return f"two versions of {ours}" if (has_own_hash or CODE in arm) and our_code != their_code else ""


def differing_settings(one: Run, other: Run) -> list[str]:
    ours, theirs = without(_own_paths(one), ()), without(_own_paths(other), ())
    for name, content in _contents(one).items():
        if content and content == _contents(other).get(name):
            ours[f"{name}.path"] = theirs[f"{name}.path"] = content
    of_entry = {name for name in ENTRY_AXES if not (one.spec.setting(name) or other.spec.setting(name))}
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name) and name not in of_entry]
    return [name for name in names if not any(name in FOLLOWS.get(leader, ()) for leader in names)]


def settings_outside(run: Run, arm: Collection[str]) -> dict[str, Any]:
    """Returns a run's settings but for those that the arms vary.

    A path counts by its content where that is known, since it may point into a snapshot.
    """
    hashed = {f"{name}.path" for name, content in _contents(run).items() if content}
    hashed |= {"image", "model"} if _contents(run).get("model") else {"image"}  # without a container, it is unused
    hashed |= {"teacher"} if _contents(run).get("teacher") else set()
    settings = {name: value for name, value in _own_paths(run).items() if name not in hashed}
    of_data = {name: content for name, content in _contents(run).items() if name.startswith((*_INPUTS, "teacher"))}
    contents = {f"{name} content": content for name, content in of_data.items()}
    return gate_needs.settings_outside(settings | contents, arm)


def _identity(run: Run, arm: Collection[str]) -> dict[str, Any]:
    """Returns all that two runs must share to be compared. The commit, paths, host and time do not count."""
    spec, known, manifest = run.spec, run.spec.provenance, run.manifest or {}
    hardware = _mapping(manifest.get("hardware"))
    identity = {
        "scenario": spec.scenario,
        "precision": spec.precision,
        "framework": spec.framework,
        "Rollcall's code": known.get("kit"),
        "reward code": known.get("reward"),
        "lock": known.get("lock") if spec.image else None,
        "nodes": None if "gpus" in arm else spec.nodes,
        "device": hardware.get("gpu" if spec.gpus else "cpu"),
        "python": manifest.get("python"),
        "start": _start(run, arm),
    }
    packages = _mapping(manifest.get("packages")).items()
    identity |= {f"package {canonical(name)}": version for name, version in packages}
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
    """Returns the run's settings with a chat template named by content, since its path may be a snapshot's.

    A run of an earlier Rollcall lacks the settings that were added since, and has them filled in.
    """
    template = _contents(run).get("chat-template")
    implied = implied_settings(run.spec.scenario)
    return implied | run.settings | ({"chat-template": _text(template)} if template else {})


def _contents(run: Run) -> dict[str, Any]:
    return flatten(_mapping(run.spec.provenance.get("contents")))


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Any) -> str:
    text = "none" if value is None else shown(value)
    return text[:12] if re.fullmatch(r"[0-9a-f]{40,}", text) else text
