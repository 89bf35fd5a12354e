"""Asks the runner's own code about jobs. It runs as a subprocess, since this package cannot import it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from rollcall.cluster.host.team_umask import team_umask
from rollcall.cluster.state import kit
from rollcall.spec import TERMINAL_VARIABLE, UserError
from rollcall.sweep.job import Job


def refusals(jobs: list[Job], dry_run: bool, offline: bool, terminal: int | None = None) -> list[str]:
    """Returns the preflight's refusals. A dry run may be made on a laptop, so it ignores what is installed here."""
    return list(ask_runner("preflight", [] if dry_run else ["--installed"], jobs, offline, terminal))


def ask_runner(module: str, arguments: list[str], jobs: list[Job], offline: bool, terminal: int | None) -> Any:
    """Returns the JSON that the module prints. Its progress bars go to the file descriptor `terminal`."""
    specs = [
        vars(job.spec) | {"provenance": {"runner": {"executor": job.runner and job.runner.executor}}} for job in jobs
    ]
    done = run_program(module, arguments, specs, offline, terminal)
    if done.returncode:
        raise UserError(f"The jobs could not be checked, so none was queued:\n{done.stderr.strip()[-2000:]}")
    return json.loads(done.stdout)


def run_program(
    module: str, arguments: list[str], given: Any, offline: bool, terminal: int | None
) -> subprocess.CompletedProcess[str]:
    """Runs one of the runner's programs, with `given` as JSON on its stdin."""
    paths = [str(folder.parent) for folder in kit.packages().values()]
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *paths]))
    env = {**os.environ, "PYTHONPATH": python_path, "PYTHONSAFEPATH": "1"}
    env |= dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE") if offline else (), "1")
    with _inheritable(terminal) as descriptors:
        return subprocess.run(
            [sys.executable, "-m", f"rollcall_runner.{module}", *arguments],
            input=json.dumps(given),
            env=env | {TERMINAL_VARIABLE: "".join(map(str, descriptors))},
            pass_fds=descriptors,
            umask=team_umask(),
            capture_output=True,
            text=True,
        )


@contextlib.contextmanager
def _inheritable(descriptor: int | None) -> Iterator[list[int]]:
    """Yields a duplicate of a file descriptor for a child, whose own standard streams take the first three numbers."""
    copies = [] if descriptor is None else [os.dup(descriptor)]
    try:
        yield copies
    finally:
        for copy in copies:
            os.close(copy)
