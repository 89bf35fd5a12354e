"""A run's scores on its held-out problems, from `samples/eval-*.jsonl`."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcall.evidence.objects import FIX_DAMAGE, read_rows
from rollcall.evidence.run import Run
from rollcall.spec import UserError

_FILE = re.compile(r"samples/eval-([0-9]{6})\.jsonl")


class Evaluation(NamedTuple):
    """A place for each sample."""

    problems: np.ndarray  # a hash, which the copies of a problem share
    scores: np.ndarray  # NaN where the sample failed

    @property
    def failed(self) -> int:
        return int(np.isnan(self.scores).sum())

    def with_failed_as(self, score: float) -> Evaluation:
        return Evaluation(self.problems, np.nan_to_num(self.scores, nan=score))


def evaluation_files(run: Run) -> dict[int, Path]:
    """Maps steps done to files. A file that is gone counts too, or an earlier one would pass for it."""
    present = (f"samples/{path.name}" for path in run.folder.samples.glob("eval-*.jsonl"))
    found = filter(None, map(_FILE.fullmatch, sorted({*present, *run.inventory})))
    return {int(each[1]): run.folder.root / each[0] for each in found}


def read_evaluation(run: Run, path: Path) -> Evaluation:
    samples = [_sample(row, run.spec.setting("data.system-prompt"), f"{path}:{line}") for line, row in read_rows(path)]
    run.check_intact(path)
    if not samples:
        raise UserError(f"{path}: it holds no sample. {FIX_DAMAGE}")
    problems, scores = zip(*samples, strict=True)
    return Evaluation(np.array(problems, dtype=np.int64), np.array(scores, dtype=float))


def last_evaluation(run: Run) -> Evaluation | None:
    files = evaluation_files(run)
    return read_evaluation(run, files[max(files)]) if files else None


def together(evaluations: Sequence[Evaluation]) -> Evaluation:
    return Evaluation(*map(np.concatenate, zip(*evaluations, strict=True)))


def _sample(row: dict[str, Any], system_prompt: Any, place: str) -> tuple[int, float]:
    """Its messages and answer name a problem, without the job's system prompt, which an arm may change."""
    try:
        own = [each for each in row["messages"] if each != {"role": "system", "content": system_prompt}]
        digest = hashlib.sha256(json.dumps([own, row["answer"]], sort_keys=True).encode()).digest()
        # Release 0.1 wrote a reward of 0 beside a failure.
        score = math.nan if row.get("failure") else row["reward"]
        is_scored = type(score) in (int, float) and abs(score) < 1e150
    except (KeyError, TypeError) as error:
        raise UserError(f"{place}: this is no sample ({error!r}). {FIX_DAMAGE}") from error
    if not is_scored and not row.get("failure"):
        raise UserError(f"{place}: the sample has neither a finite `reward` nor a `failure`. {FIX_DAMAGE}")
    return int.from_bytes(digest[:8], "big", signed=True), score
