"""Picks the benchmark that a job asks for."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.bench.script import run_script
from rollcall_runner.runtime.node import Rendezvous
from rollcall_runner.runtime.ports import LOOPBACK


def run_benchmark(
    spec: JobSpec, folder: RunFolder, private: Path, node: int = 0, rendezvous: Rendezvous | None = None
) -> dict[str, Any]:
    """Returns the job's summary. A benchmark keeps no checkpoint: another attempt starts over."""
    if spec.setting("script"):
        return run_script(spec, folder, node, rendezvous.host if rendezvous else LOOPBACK)
    # A script may run in any image, so it must start without the libraries that these import.
    from rollcall_runner.bench.fixed_lengths import run_fixed_lengths
    from rollcall_runner.bench.replay import run_replay

    return (run_replay if spec.scenario == "replay" else run_fixed_lengths)(spec, folder, private)
