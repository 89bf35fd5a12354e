"""Gives this process a runner's `setup` and `variables`, while it builds the commands that inherit them."""

from __future__ import annotations

import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollcall.config.runner import Runner
from rollcall.spec import JobSpec, UserError

_PATIENCE_S = 300
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
_REPORT = "import json, os, resource; json.dump([dict(os.environ), [resource.getrlimit(n) for n in {}]], open({}, 'w'))"


def variables_of(runner: Runner, spec: JobSpec | None = None) -> dict[str, str]:
    own = spec.setting("variables") if spec else None
    return {name: str(value) for name, value in {**runner.variables, **(own or {})}.items()}


@contextmanager
def site_environment(setup: Path | None, variables: Mapping[str, str], folder: Path) -> Iterator[None]:
    """Sources `setup` in `folder`, and then sets the variables. Only the script's `ulimit`s outlast the block."""
    before = dict(os.environ)
    try:
        os.environ.update(variables)
        if setup:
            exported, limits = _source(setup, folder)
            _replace_environment(exported | dict(variables))
            for limit, values in zip(_LIMITS, limits, strict=True):
                resource.setrlimit(limit, tuple(values))
        yield
    finally:
        _replace_environment(before)


def _source(script: Path, folder: Path) -> Any:
    """Returns the variables and limits that the script leaves. They may hold secrets, so they go to no disk."""
    with os.fdopen(os.memfd_create("setup"), encoding="utf-8") as report, tempfile.TemporaryFile() as output:
        tell = shlex.join([sys.executable, "-I", "-S", "-c", _REPORT.format(_LIMITS, report.fileno())])
        command = ["bash", "-c", f"source {shlex.quote(str(script))} && exec {tell}"]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            status = subprocess.call(command, cwd=folder, pass_fds=[report.fileno()], timeout=_PATIENCE_S, **streams)
            ending = f"ended with status {status}" if status else "calls `exit`, though it is sourced"
        except subprocess.TimeoutExpired:
            ending = f"took over {_PATIENCE_S} s"
        report.seek(0)
        if text := report.read():
            return json.loads(text)
        output.seek(0)
        said = output.read()[-2000:].decode(errors="replace").strip()
    raise UserError(f"The runner's `setup` {ending}. Correct it, and use `rollcall submit --rerun-failed`.\n{said}")


def _replace_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
