"""Lays out the runs folder, which has a folder for each job and Rollcall's own state beside them."""

from __future__ import annotations

import os
from pathlib import Path

from rollcall.config.paths import runs_dir
from rollcall.spec import RunFolder

ATTEMPT_FILE = "attempt.json"


class Store:
    def __init__(self, root: Path, project: Path | None = None) -> None:
        self.root = root
        self.project = project  # unknown on a compute node
        state = root / ".state"
        self.ledger = state / "ledger"
        self.names = state / "names"
        self.freed = state / "freed"
        self.batches = state / "batches"
        self.snapshots = state / "snapshots"
        self.hosts = state / "hosts"
        self.halvings = state / "halvings"
        self.budgets = state / "budgets"
        self.endings = state / "endings"
        self.files = state / "files"
        self.exports = root / "exports"
        self.cache = root / ".cache"
        self.compiled = root / ".compiled"
        self.own_compiled = self.compiled / str(os.getuid())

    @classmethod
    def of_project(cls, project: Path) -> Store:
        return cls(runs_dir(project).resolve(), project)

    def run(self, job_id: str) -> RunFolder:
        return RunFolder(self.root / job_id)

    def log(self, job_id: str, node: int = 0) -> Path:
        return self.run(job_id).logs / (f"node-{node}.log" if node else "job.log")
