"""Times `rollcall status`, start-up included, beside the bare squeue that it needs, on a real Slurm of its own.

    .ci/install-slurm && sudo .venv/bin/python -m benchmarks.status_speed

The jobs are really queued. For the finished column, their run folders are then written as a job would leave them.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.sandbox import Sandbox
from tests.support.slurm import Slurm
from tests.support.sweeps import SLURM, SweepProject

from rollcall.cluster.ledger import Ledger
from rollcall.cluster.store import ATTEMPT_FILE, Store

ATTEMPT = '{"version":1,"batch":"%s","state":"succeeded","step":3,"reward":0.5,"slurm_id":"1_0","failure":null}'


def median_seconds(action: Callable[[], object], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def finish(store: Store) -> None:
    for job_id, (claim, _) in Ledger(store).claims.items():
        folder = store.run(job_id)
        folder.root.mkdir()
        folder.result.write_text('{"version": 1, "status": "succeeded"}')
        (folder.root / ATTEMPT_FILE).write_text(ATTEMPT % claim.folder.name)


def measure(slurm: Slurm, folder: Path, jobs: int) -> list[float]:
    project = SweepProject(folder / "project", slurm.sandbox.prefix, slurm.environment)
    project.configure(SLURM | {"partition": "closed"}, jobs=jobs).rollcall("submit")
    assert f"{jobs:,} pending" in project.rollcall("status")
    times = [median_seconds(slurm.queue), median_seconds(lambda: project.rollcall("status"))]
    finish(Store(project.runs))
    assert f"{jobs:,} succeeded" in project.rollcall("status")
    return [
        *times,
        median_seconds(lambda: project.rollcall("status")),
        median_seconds(lambda: project.rollcall("status", "--json")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[1000, 5000, 10000, 20000])
    print(f"{'jobs':>6} {'squeue':>9} {'pending':>9} {'finished':>9} {'as JSON':>9}")
    for jobs in parser.parse_args().jobs:
        with tempfile.TemporaryDirectory() as scratch, Sandbox() as sandbox:
            times = measure(Slurm(sandbox, Path(scratch, "slurm")), Path(scratch), jobs)
        print(f"{jobs:6}", *(f"{seconds:7.2f} s" for seconds in times), flush=True)


if __name__ == "__main__":
    main()
