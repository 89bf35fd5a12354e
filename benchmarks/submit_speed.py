"""Times `rollcall submit`, with its start-up and checks, beside one submitit call for each job.

.venv/bin/python -m benchmarks.submit_speed
.venv/bin/python -m tests.support.guest .venv/bin/python -m benchmarks.submit_speed --repeats 1
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack

from benchmarks.slurm_site import WHICH, new_site

PEER = """
import sys, submitit
folder, jobs, pause_s = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
executor = submitit.SlurmExecutor(folder)
executor.update_parameters(gres="gpu:1", time=30, wckey=None)
executor._throttling = pause_s
for seed in range(jobs):
    executor.submit(print, seed)
"""
SUBMITITS_PAUSE_S = 0.2


def seconds_to_queue(jobs: int, pause_s: float | None) -> float:
    """Times queueing the jobs: by submitit with `pause_s` between calls, or without a pause by Rollcall."""
    with ExitStack() as cleanup:
        slurm, project = new_site(cleanup, jobs)
        started = time.perf_counter()
        if pause_s is None:
            project.rollcall("submit", "--offline")
        else:
            slurm.run(sys.executable, "-c", PEER, project.root / "peer", jobs, pause_s)
        seconds = time.perf_counter() - started
        assert len(slurm.queue()) == jobs
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3, help="submitit with its own pause runs only once")
    args = parser.parse_args()
    rounds = [[seconds_to_queue(args.jobs, pause_s) for pause_s in (None, 0.0)] for _ in range(args.repeats)]
    ours, hurried = map(statistics.median, zip(*rounds, strict=True))
    usual = seconds_to_queue(args.jobs, SUBMITITS_PAUSE_S)
    print(f"{args.jobs:,} jobs, against {WHICH}")
    for name, seconds in {"rollcall submit": ours, "submitit, its pause removed": hurried, "submitit": usual}.items():
        print(f"{name:28} {seconds:7.2f} s  {seconds / ours:6.1f} x")


if __name__ == "__main__":
    main()
