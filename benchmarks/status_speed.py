"""Times `rollcall status`, start-up included, beside the bare squeue that it needs, on a real Slurm of its own.

    .ci/install-slurm && sudo .venv/bin/python -m benchmarks.status_speed

The jobs are really queued. For the finished rows, their run folders are then written as a job would leave them.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.support.sandbox import Sandbox
from tests.support.slurm import Slurm
from tests.support.sweeps import SLURM, SweepProject

from rollcall.cluster.ledger import Ledger
from rollcall.cluster.store import ATTEMPT_FILE, Store

ATTEMPT = '{"version":1,"batch":"%s","state":"succeeded","step":3,"reward":0.5,"slurm_id":"1_0","failure":null}'


def median_seconds(actions: list[Callable[[], object]], repeats: int = 9) -> list[float]:
    """The actions take turns, so that a change in the machine's load falls on all alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(repeats):
        for action, taken in zip(actions, times, strict=True):
            started = time.perf_counter()
            action()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken) for taken in times]


def finish(store: Store) -> None:
    for job_id, (claim, _) in Ledger(store).claims.items():
        folder = store.run(job_id)
        folder.root.mkdir()
        folder.result.write_text('{"version": 1, "status": "succeeded"}')
        (folder.root / ATTEMPT_FILE).write_text(ATTEMPT % claim.folder.name)


def submitted(cleanup: ExitStack, jobs: int) -> tuple[Slurm, SweepProject]:
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    slurm = Slurm(cleanup.enter_context(Sandbox()), folder / "slurm", nodes=[])
    project = SweepProject(folder / "project", slurm.sandbox.prefix, slurm.environment)
    project.configure(SLURM | {"partition": "closed"}, jobs=jobs).rollcall("submit")
    assert len(slurm.queue()) == jobs
    assert f"{jobs:,} pending" in project.rollcall("status")
    return slurm, project


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[1000, 5000, 10000, 20000])
    sizes = parser.parse_args().jobs
    with ExitStack() as cleanup:
        slurms, projects = zip(*(submitted(cleanup, jobs) for jobs in sizes), strict=True)
        rows = {"squeue alone": median_seconds([slurm.queue for slurm in slurms])}
        rows["pending"] = median_seconds([partial(each.rollcall, "status") for each in projects])
        for jobs, project in zip(sizes, projects, strict=True):
            finish(Store(project.runs))
            assert f"{jobs:,} succeeded" in project.rollcall("status")
        rows["finished"] = median_seconds([partial(each.rollcall, "status") for each in projects])
        rows["finished, --json"] = median_seconds([partial(each.rollcall, "status", "--json") for each in projects])
    print(f"{'jobs':16}", *(f"{jobs:8,}" for jobs in sizes))
    for name, times in rows.items():
        print(f"{name:16}", *(f"{seconds:6.2f} s" for seconds in times))


if __name__ == "__main__":
    main()
