"""`python -m rollcall_runner RUN_FOLDER`: runs the folder's spec.json, and turns its outcome into a result."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from rollcall.spec import EXIT_INTERRUPTED, JobResult, JobSpec, RunFolder, UserError
from rollcall_runner.errors import ChildDied, JobError
from rollcall_runner.interrupts import TimeWarning, exit_on_termination
from rollcall_runner.limits import unsupported_job
from rollcall_runner.telemetry.manifest import write_manifest

log = logging.getLogger("rollcall_runner")


def main() -> int:
    time_warning = TimeWarning()
    exit_on_termination()
    parser = argparse.ArgumentParser(prog="python -m rollcall_runner", description="Run one Rollcall job.")
    parser.add_argument("folder", type=Path, help="a run folder that holds spec.json")
    folder = RunFolder(parser.parse_args().folder.resolve())
    _log_to_stdout()
    try:
        spec = JobSpec.read(folder.spec)
    except UserError as error:
        log.error("%s", error)
        return 1
    if not (folder.result.exists() and JobResult.read(folder.result).succeeded):
        folder.result.unlink(missing_ok=True)
        result = _outcome(spec, folder, time_warning)
        if result is None:
            log.info("Saved, and stopped for the time limit.")
            return EXIT_INTERRUPTED
        result.write(folder.result)
    result = JobResult.read(folder.result)
    if result.error:
        log.error("%s", result.error)
    write_manifest(spec, folder)
    return 0 if result.succeeded else 1


def _outcome(spec: JobSpec, folder: RunFolder, time_warning: TimeWarning) -> JobResult | None:
    try:
        summary = _run(spec, folder, time_warning)
    except UserError as error:
        return JobResult("failed", f"{spec.origin or spec.key}: {error}")
    except (JobError, ChildDied) as error:
        return JobResult("failed", str(error))
    except Exception as error:
        log.exception("The runner failed unexpectedly.")
        return JobResult("failed", f"{type(error).__name__}: {error}")
    return None if summary is None else JobResult("succeeded", summary=summary)


def _run(spec: JobSpec, folder: RunFolder, time_warning: TimeWarning) -> dict[str, Any] | None:
    if problems := list(unsupported_job(spec)):
        raise UserError(" Also, ".join(problems))
    folder.logs.mkdir(exist_ok=True)
    _prepare_environment(spec)
    from rollcall_runner.rl.job import run_rl  # imports torch, which reads the environment once

    return run_rl(spec, folder, time_warning)


def _prepare_environment(spec: JobSpec) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if spec.gpus == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        options = os.environ.get(name, "").split(",")
        kept = [option for option in options if not option.strip().startswith("expandable_segments")]
        if kept != options:
            log.warning("%s: expandable_segments is ignored, since its memory cannot be shared with vLLM.", name)
            os.environ[name] = ",".join(kept)


def _log_to_stdout() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # Megatron reports, many times over, that it runs without Transformer Engine, which is how it is meant to run here.
    warnings.filterwarnings("ignore", module="megatron")
    logging.getLogger("megatron").setLevel(logging.ERROR)


if __name__ == "__main__":
    sys.exit(main())
