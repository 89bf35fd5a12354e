"""Finds the runs that a comparison names, and judges them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.spec import UserError

if TYPE_CHECKING:
    from rollcall.evidence.run import Run
    from rollcall.evidence.verdict import GateReport


def compare_arms(
    root: Path,
    words: Sequence[str],
    gate: Mapping[str, Any],
    differences: Sequence[str],
    among: str | None,
    across_code: bool = False,
) -> GateReport:
    """Judges the arms that `words` name against the first. `differences` are the settings in which they may differ."""
    from rollcall.evidence.currency import mark_outdated
    from rollcall.evidence.gates.comparison import compare  # not on top, so that --help need not load SciPy

    arms = [_runs(word, root, among) for word in words]
    mark_outdated((each for runs in arms for each in runs), root, Store.of_project(root).root, across_code)
    varied = [*differences, *(name for word in words for name in _settings(word))]
    return compare(arms, dict(gate), varied, across_code)


def _runs(word: str, root: Path, among: str | None) -> list[Run]:
    from rollcall.evidence.run import Run

    if Path(word).is_dir():
        return [Run(Path(word))]
    if not (wanted := _settings(word)):
        return [Run(folder) for part in word.split(",") for folder in _folders(part, root)]
    ledger = Ledger(Store.of_project(root))
    folders = [ledger.store.run(job_id) for job_id in ledger.select([among] if among else [])]
    runs = [Run(folder.root) for folder in folders if folder.spec.exists()]
    if picked := [each for each in runs if each.has(wanted)]:
        return picked
    raise UserError(f"no started job of {among or ledger.last_sweep} has {word}. See `rollcall status`.")


def _folders(word: str, project: Path) -> list[Path]:
    if word and Path(word).is_dir():
        return [Path(word)]
    if "/" in word:
        raise UserError(f"{word} is no folder. Give a run folder, a job id, or a setting such as logp=fused.")
    ledger = Ledger(Store.of_project(project))
    return [ledger.store.run(job_id).root for job_id in ledger.select([word])]


def _settings(word: str) -> dict[str, Any]:
    if Path(word).is_dir() or not re.match(r"[\w.-]+=", word):
        return {}
    return {name: parse_value(text) for name, _, text in (part.partition("=") for part in word.split(","))}


def parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
