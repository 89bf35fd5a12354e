"""Times `rollcall status`, start-up included, beside the bare squeue that it needs.

    .venv/bin/python -m benchmarks.status_speed
    .venv/bin/python -m tests.support.guest .venv/bin/python -m benchmarks.status_speed --jobs 1000 10000 --repeats 3

The jobs are really submitted. For the finished rows, their run folders are then written as a job would leave them.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from benchmarks.slurm_site import WHICH, AnySlurm, new_site
from tests.support.past_sweeps import write_entry
from tests.support.sweeps import SweepProject

from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import ATTEMPT_FILE, Store

ON_A_LONG_LEDGER = ("status", "status sweep-1", "sweeps")
ATTEMPT = '{"version":1,"batch":"%s","state":"succeeded","step":3,"reward":0.5,"slurm_id":"1_0","failure":null}'


def median_seconds(actions: list[Callable[[], object]], repeats: int, clock: Callable[[], float]) -> list[float]:
    """Returns each action's median time. They are interleaved, so that changes in load affect all alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(repeats):
        for action, taken in zip(actions, times, strict=True):
            started = clock()
            action()
            taken.append(clock() - started)
    return [statistics.median(taken) for taken in times]


def childrens_processor_time() -> float:
    return os.times().children_user + os.times().children_system


def finish(store: Store) -> None:
    for job_id, (claim, _) in Ledger(store).claims.items():
        folder = store.run(job_id)
        folder.root.mkdir()
        folder.result.write_text('{"version": 1, "status": "succeeded"}')
        (folder.root / ATTEMPT_FILE).write_text(ATTEMPT % claim.folder.name)


def submitted(cleanup: ExitStack, jobs: int) -> tuple[AnySlurm, SweepProject]:
    slurm, project = new_site(cleanup, jobs)
    project.rollcall("submit", "--offline")
    assert len(slurm.queue()) == jobs
    assert f"{jobs:,} pending" in project.rollcall("status")
    return slurm, project


def after_past_sweeps(cleanup: ExitStack, sweeps: int) -> SweepProject:
    """Submits 100 jobs to a ledger that has so many earlier sweeps of 100."""
    _, project = new_site(cleanup, 100)
    for number in range(1, sweeps + 1):
        jobs = [f"{number:09x}{job:03}" for job in range(100)]
        write_entry(Store(project.runs), number, jobs, jobs, jobs)
    project.rollcall("submit", "--offline")
    assert "100 pending" in project.rollcall("status")
    return project


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[1000, 5000, 10000, 20000])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--processor-time", action="store_true", help="in place of wall time, on a busy machine")
    parser.add_argument("--past-sweeps", type=int, nargs="+", help="time a sweep of 100 jobs after so many others")
    args = parser.parse_args()
    clock = childrens_processor_time if args.processor_time else time.perf_counter
    sizes, median = args.jobs, partial(median_seconds, repeats=args.repeats, clock=clock)
    if args.past_sweeps:
        for sweeps in args.past_sweeps:
            with ExitStack() as cleanup:
                project = after_past_sweeps(cleanup, sweeps)
                times = median([partial(project.rollcall, *each.split(), status=None) for each in ON_A_LONG_LEDGER])
            print(f"{sweeps:7,} past sweeps", *map("{} {:.2f} s".format, ON_A_LONG_LEDGER, times), sep="  ")
        return
    with ExitStack() as cleanup:
        slurms, projects = zip(*(submitted(cleanup, jobs) for jobs in sizes), strict=True)
        rows = {"squeue alone": median([slurm.queue for slurm in slurms])}
        rows["pending"] = median([partial(each.rollcall, "status") for each in projects])
        for jobs, project in zip(sizes, projects, strict=True):
            finish(Store(project.runs))
            assert f"{jobs:,} succeeded" in project.rollcall("status")
        rows["finished"] = median([partial(each.rollcall, "status") for each in projects])
        rows["finished, --json"] = median([partial(each.rollcall, "status", "--json") for each in projects])
    print(f"Against {WHICH}")
    print(f"{'jobs':16}", *(f"{jobs:8,}" for jobs in sizes))
    for name, times in rows.items():
        print(f"{name:16}", *(f"{seconds:6.2f} s" for seconds in times))


if __name__ == "__main__":
    main()
