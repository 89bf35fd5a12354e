"""Reads the requests that a serving job recorded."""

from __future__ import annotations

import math

from rollcall.evidence.objects import FIX_DAMAGE, read_rows, typed
from rollcall.evidence.run import Run
from rollcall.spec import UserError
from rollcall.spec.serving import RequestRecord, ServingSummary

Outcomes = dict[tuple[str, int], RequestRecord]  # by prompt and repeat


def read_outcomes(run: Run) -> Outcomes:
    path = run.folder.requests
    found: Outcomes = {}
    for line, row in read_rows(path):
        record = typed(row, RequestRecord, f"{path}:{line}")
        if found.setdefault((record.prompt, record.repeat), record) is not record:
            raise UserError(f"{path}:{line}: {record.prompt!r} comes twice in repeat {record.repeat}. {FIX_DAMAGE}")
        times = [time for time in (record.latency_s, record.first_token_s) if time is not None]
        if not all(0 < time < math.inf for time in times) or not math.isfinite(record.score or 0):
            raise UserError(f"{path}:{line}: a score must be finite, and a time above 0 too. {FIX_DAMAGE}")
    run.check_intact(path)
    return found


def read_serving(run: Run) -> list[ServingSummary]:
    path = run.folder.serving
    summaries = [typed(row, ServingSummary, f"{path}:{line}") for line, row in read_rows(path)]
    run.check_intact(path)
    return summaries
