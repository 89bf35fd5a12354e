"""Reads a run's scores on its held-out problems from `samples/eval-*.jsonl`."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcall.evidence.objects import FIX_DAMAGE, read_rows
from rollcall.evidence.run import Run
from rollcall.spec import UserError
from rollcall.spec.eval_sets import Measure, key_of, pass_at

_FILE = re.compile(r"samples/eval-([0-9]{6})\.jsonl")


class Evaluation(NamedTuple):
    """Holds one evaluation as columns, with a position for each sample."""

    problems: np.ndarray  # a hash, which the copies of a problem share
    scores: np.ndarray  # NaN where the sample failed

    @property
    def failed(self) -> int:
        return int(np.isnan(self.scores).sum())

    def with_failed_as(self, score: float) -> Evaluation:
        return Evaluation(self.problems, np.nan_to_num(self.scores, nan=score))

    def pass_at(self, k: int) -> Evaluation:
        """Gives each problem one score, its pass@k. With 0 for `k` the scores stay as they are."""
        if not k:
            return self
        problems, places = np.unique(self.problems, return_inverse=True)
        counts = (np.bincount(places[each], None, len(problems)) for each in (~np.isnan(self.scores), self.scores >= 1))
        return Evaluation(problems, np.array([pass_at(k, *each) for each in zip(*counts, strict=True)], float))


_EMPTY = Evaluation(np.empty(0, np.int64), np.empty(0))


def evaluation_files(run: Run) -> dict[int, Path]:
    """Maps steps done to files. A file that is gone counts too, or an earlier one would pass for it."""
    present = (f"samples/{path.name}" for path in run.folder.samples.glob("eval-*.jsonl"))
    found = filter(None, map(_FILE.fullmatch, sorted({*present, *run.inventory})))
    return {int(each[1]): run.folder.root / each[0] for each in found}


def read_sets(run: Run, path: Path) -> dict[str, Evaluation]:
    """Returns each held-out set by its name. That of `eval.data` has none."""
    samples: dict[str, list[tuple[int, float]]] = {}
    for line, row in read_rows(path):
        name = str(row.get("source", ""))
        system_prompt = run.settings.get(key_of(name, "data.system-prompt"), run.spec.setting("data.system-prompt"))
        samples.setdefault(name, []).append(_sample(row, system_prompt, f"{path}:{line}"))
    run.check_intact(path)
    if not samples:
        raise UserError(f"{path}: it holds no sample. {FIX_DAMAGE}")
    columns = {name: list(zip(*its, strict=True)) for name, its in samples.items()}
    return {name: Evaluation(np.array(its[0], np.int64), np.array(its[1], float)) for name, its in columns.items()}


def of_set(sets: Mapping[str, Evaluation], name: str) -> Evaluation:
    """Returns one held-out set's evaluation, or all sets as one if `name` is empty. An absent set has no samples."""
    return together([_EMPTY, *(each for its_name, each in sets.items() if name in ("", its_name))])


def last_sets(run: Run) -> dict[str, Evaluation]:
    files = evaluation_files(run)
    return read_sets(run, files[max(files)]) if files else {}


def tested_measures(runs: Iterable[Run]) -> list[Measure]:
    """Lists the runs' held-out measures but for pass@1, which for a reward of 0 or 1 is the mean again."""
    return list(dict.fromkeys(measure for run in runs for measure in run.measures if measure.k != 1))


def together(evaluations: Sequence[Evaluation]) -> Evaluation:
    return Evaluation(*map(np.concatenate, zip(*evaluations, strict=True)))


def _sample(row: dict[str, Any], system_prompt: Any, place: str) -> tuple[int, float]:
    """Returns a sample's problem hash and its score.

    The hash omits the job's system prompt, which an arm may change.
    """
    try:
        own = [each for each in row["messages"] if each != {"role": "system", "content": system_prompt}]
        digest = hashlib.sha256(
            json.dumps([own, row["answer"], *filter(None, [row.get("source")])], sort_keys=True).encode()
        ).digest()
        # Release 0.1 wrote a reward of 0 beside a failure.
        score = math.nan if row.get("failure") else row["reward"]
        is_scored = type(score) in (int, float) and abs(score) < 1e150
    except (KeyError, TypeError) as error:
        raise UserError(f"{place}: this is no sample ({error!r}). {FIX_DAMAGE}") from error
    if not is_scored and not row.get("failure"):
        raise UserError(f"{place}: the sample has neither a finite `reward` nor a `failure`. {FIX_DAMAGE}")
    return int.from_bytes(digest[:8], "big", signed=True), score
