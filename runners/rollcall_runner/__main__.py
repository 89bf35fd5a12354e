"""`python -m rollcall_runner RUN_FOLDER`: runs the folder's spec.json, and turns its outcome into a result."""

from __future__ import annotations

import argparse
import functools
import importlib
import logging
import sys
from pathlib import Path

from rollcall.spec import EXIT_INTERRUPTED, JobResult, JobSpec, RunFolder, UserError
from rollcall.spec.limits import rank_count, unsupported_job
from rollcall_runner.environment import log_to_stdout, prepare_environment, private_folder
from rollcall_runner.errors import ChildDied, JobError
from rollcall_runner.interrupts import TimeWarning, exit_on_termination
from rollcall_runner.ranks import Outcome, run_ranks
from rollcall_runner.telemetry.manifest import write_manifest

log = logging.getLogger("rollcall_runner")


def main() -> int:
    time_warning = TimeWarning()
    exit_on_termination()
    parser = argparse.ArgumentParser(prog="python -m rollcall_runner", description="Run one Rollcall job.")
    parser.add_argument("folder", type=Path, help="a run folder that holds spec.json")
    folder = RunFolder(parser.parse_args().folder.resolve())
    log_to_stdout()
    try:
        spec = JobSpec.read(folder.spec)
        result = JobResult.read(folder.result) if folder.result.exists() else None
    except UserError as error:
        log.error("%s", error)
        return 1
    if not (result and result.succeeded):
        folder.result.unlink(missing_ok=True)
        result = _run_job(spec, folder, time_warning)
        if result is None:
            log.info("Saved, and stopped for the time limit.")
            return EXIT_INTERRUPTED
        result.write(folder.result)
    if result.error:
        log.error("%s", result.error)
    write_manifest(spec, folder)
    return 0 if result.succeeded else 1


def _run_job(spec: JobSpec, folder: RunFolder, time_warning: TimeWarning) -> Outcome:
    if problems := list(unsupported_job(spec)):
        return _users_mistake(spec, " Also, ".join(problems))
    folder.logs.mkdir(exist_ok=True)
    size = rank_count(spec)
    prepare_environment(spec.gpus, size)
    with private_folder() as private:
        run_rank = functools.partial(_run_rank, spec, folder, private, time_warning)
        if size == 1:
            return run_rank(0)
        if spec.gpus == 0:
            importlib.import_module("rollcall_runner.rl.job")  # once for all ranks; on a GPU it would start CUDA
        return run_ranks(size, run_rank, warned=lambda: time_warning.received)


def _run_rank(spec: JobSpec, folder: RunFolder, private: Path, time_warning: TimeWarning, rank: int) -> Outcome:
    if rank:
        log.setLevel(logging.ERROR)
    try:
        from rollcall_runner.rl.job import run_rl  # imports torch, which reads the environment once

        summary = run_rl(spec, folder, rank, private, time_warning)
    except UserError as error:
        return _users_mistake(spec, str(error))
    except (JobError, ChildDied) as error:
        return JobResult("failed", str(error))
    except Exception as error:
        log.exception("Rank %d failed unexpectedly.", rank)
        return JobResult("failed", f"{type(error).__name__}: {error}")
    return None if summary is None else JobResult("succeeded", summary=summary)


def _users_mistake(spec: JobSpec, message: str) -> JobResult:
    return JobResult("failed", f"{spec.origin or spec.key}: {message}")


if __name__ == "__main__":
    sys.exit(main())
