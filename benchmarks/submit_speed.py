"""Times `rollcall submit` beside one submitit call for each job, on a real Slurm of its own.

.ci/install-slurm && sudo .venv/bin/python -m benchmarks.submit_speed
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.sandbox import Sandbox
from tests.support.slurm import Slurm
from tests.support.sweeps import SLURM, SweepProject

PEER = """
import sys, submitit
folder, jobs, pause_s = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
executor = submitit.SlurmExecutor(folder)
executor.update_parameters(partition="closed", gres="gpu:1", time=30, wckey=None)
executor._throttling = pause_s
for seed in range(jobs):
    executor.submit(print, seed)
"""


def timed(slurm: Slurm, jobs: int, submit: Callable[[], object]) -> float:
    started = time.perf_counter()
    submit()
    seconds = time.perf_counter() - started
    assert len(slurm.queue()) == jobs
    slurm.run("scancel", "--user=root")
    return seconds


def measure(slurm: Slurm, folder: Path, jobs: int, with_pause: bool) -> dict[str, float]:
    project = SweepProject(folder / "project", slurm.sandbox.prefix, slurm.environment, scripted=False)
    project.configure(SLURM | {"partition": "closed"}, jobs=jobs, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    times = {"rollcall submit": timed(slurm, jobs, lambda: project.rollcall("submit", "--offline"))}
    pauses = {"submitit, its pause removed": 0.0} | ({"submitit": 0.2} if with_pause else {})
    for name, pause_s in pauses.items():
        command = (sys.executable, "-c", PEER, folder / name, jobs, pause_s)
        times[name] = timed(slurm, jobs, lambda command=command: slurm.run(*command))  # type: ignore[misc]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3, help="submitit with its own pause runs only once")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Sandbox() as sandbox:
        slurm = Slurm(sandbox, Path(scratch, "slurm"))
        rounds = [measure(slurm, Path(scratch, str(n)), args.jobs, with_pause=n == 0) for n in range(args.repeats)]
    medians = {name: statistics.median(each[name] for each in rounds if name in each) for name in rounds[0]}
    for name, seconds in medians.items():
        print(f"{name:28} {seconds:7.2f} s  {seconds / medians['rollcall submit']:6.1f} x")


if __name__ == "__main__":
    main()
