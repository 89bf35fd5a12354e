"""Writes metrics.jsonl, one flat object per step. Memory and checkpoints hold the rows too, so damage is repaired."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from rollcall.spec import RunFolder, write_atomically
from rollcall.spec.claims import claimed, require_claim

METRICS_VERSION = 1
Row = dict[str, Any]


class MetricsFile:
    def __init__(self, folder: RunFolder, source: Path, first_step: int) -> None:
        """Starts with the rows of `source` before `first_step`. Later steps run again, and each must appear once."""
        self._folder = folder
        self.rows = _intact_rows(source, first_step)
        self.rewrite()

    @property
    def text(self) -> str:
        return "".join(json.dumps(row) + "\n" for row in self.rows)

    def add(self, step: int, values: dict[str, float]) -> None:
        self.rows.append({"version": METRICS_VERSION, "step": step} | values)

    def append_newest(self) -> None:
        with self._folder.metrics.open("a", encoding="utf-8") as file:
            # A newer attempt begins by replacing the file, so a write after this check cannot reach its rows.
            require_claim(self._folder)
            file.write(json.dumps(self.rows[-1]) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def rewrite(self) -> None:
        with claimed(self._folder):
            write_atomically(self._folder.metrics, self.text)


def _intact_rows(source: Path, first_step: int) -> list[Row]:
    rows: dict[int, Row] = {}
    for line in source.read_bytes().splitlines() if source.exists() else ():
        with contextlib.suppress(ValueError, TypeError, KeyError):
            row = json.loads(line)
            if row["step"] in range(first_step) and all(isinstance(each, int | float | None) for each in row.values()):
                rows[row["step"]] = row
    return [rows[step] for step in sorted(rows)]
