"""A run's outcome for each prompt: its requests, or else its last evaluation."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcall.evidence.objects import read_rows, typed
from rollcall.evidence.run import Run
from rollcall.spec import UserError
from rollcall.spec.serving import RequestRecord, ServingSummary

Outcomes = dict[tuple[str, int], RequestRecord]  # by prompt and repeat


def read_outcomes(run: Run) -> Outcomes:
    path = outcomes_file(run)
    return outcomes_in(path) if path else {}


def outcomes_in(path: Path) -> Outcomes:
    found: Outcomes = {}
    for line, row in _evaluated(path) if path.name.startswith("eval-") else read_rows(path):
        record = typed(row, RequestRecord, f"{path}:{line}")
        if found.setdefault((record.prompt, record.repeat), record) is not record:
            raise UserError(f"{path}:{line}: {record.prompt!r} comes twice in repeat {record.repeat}. Keep one.")
        times = [time for time in (record.latency_s, record.first_token_s) if time is not None]
        if not all(0 < time < math.inf for time in times) or not math.isfinite(record.score or 0):
            raise UserError(f"{path}:{line}: a score must be finite, and a time above 0 too. Run the job again.")
    return found


def outcomes_file(run: Run) -> Path | None:
    if run.folder.requests.exists():
        return run.folder.requests
    return max(evaluation_files(run), default=None)


def evaluation_files(run: Run) -> list[Path]:
    return sorted(run.folder.samples.glob(f"eval-{'[0-9]' * 6}.jsonl"))


def read_serving(run: Run) -> list[ServingSummary]:
    return [typed(row, ServingSummary, f"{run.folder.serving}:{line}") for line, row in read_rows(run.folder.serving)]


def _evaluated(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The question and its answer name a prompt, since an arm may change the system prompt."""
    seen: Counter[str] = Counter()
    for line, row in read_rows(path):
        try:
            question = json.dumps([row["prompt_index"], row["messages"][-1], row["answer"]])
            prompt, score = hashlib.sha256(question.encode()).hexdigest()[:16], row["reward"]
        except (KeyError, IndexError, TypeError) as error:
            raise UserError(f"{path}:{line}: this is no sample ({error!r}). Restore the file.") from error
        yield line, {"prompt": prompt, "repeat": seen[prompt], "score": score}
        seen[prompt] += 1
