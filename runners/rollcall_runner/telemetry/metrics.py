"""metrics.jsonl: one flat object a step."""

from __future__ import annotations

import json
import os

from rollcall.spec import RunFolder, write_atomically

METRICS_VERSION = 1


class MetricsFile:
    def __init__(self, folder: RunFolder, first_step: int) -> None:
        """Steps from `first_step` on will be run again, so their lines go: the file has each step once."""
        self._path = folder.metrics
        kept = [row for row in folder.read_metrics() if row["step"] < first_step]
        write_atomically(self._path, "".join(json.dumps(row) + "\n" for row in kept))

    def append(self, step: int, values: dict[str, float]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"version": METRICS_VERSION, "step": step} | values) + "\n")
            file.flush()
            os.fsync(file.fileno())  # a checkpoint that follows must not outlive this line
