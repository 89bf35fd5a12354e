"""Runs the user's benchmark script under InferenceX's variables."""

from __future__ import annotations

import contextlib
import os
import random
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.bench.bench_result import RESULT_NAME, record_result, result_folder
from rollcall_runner.bench.program import run_beside, run_program
from rollcall_runner.bench.script_check import check_script
from rollcall_runner.bench.script_errors import excerpts
from rollcall_runner.bench.script_variables import variables
from rollcall_runner.bench.script_workspace import workspace
from rollcall_runner.runtime.errors import ChildDied, JobError

_PORTS = range(10_000, 20_000)  # InferenceX's scripts add up to 12,000, and Linux hands out those from 32,768


def run_script(spec: JobSpec, folder: RunFolder, node: int, first_node: str) -> dict[str, Any]:
    """Runs the script on this node. Only the first node, whose address is `first_node`, returns a summary."""
    check_script(spec)
    script, results = spec.setting("script"), result_folder(folder, node)
    name, log = f"The script {script}", folder.logs / (f"script-{node}.log" if node else "script.log")
    place = {"NODE_RANK": node, "NNODES": spec.nodes, "MASTER_ADDR": first_node, "PORT": _free_port()}
    environment = _inherited() | {key: str(value) for key, value in place.items()} | {"RESULT_DIR": str(results)}
    environment |= variables(spec)
    start = log.stat().st_size if log.exists() else 0
    try:
        with _command(spec, results) as argv:
            if node:
                run_beside(name, argv, environment, log, folder.result.exists)
                return {}
            run_program(name, argv, environment, log)
        return _summary(spec, folder, results)
    except (JobError, ChildDied) as error:
        cause = str(error).partition(f" From {log}:")[0]
        raise JobError(cause + excerpts(log, start, results)) from error


@contextlib.contextmanager
def _command(spec: JobSpec, results: Path) -> Iterator[list[str]]:
    script = spec.setting("script")
    if spec.serving.workspace:
        with workspace(spec, results) as enter:
            yield [*enter, "bash", script]
    else:
        yield ["env", "-C", str(results), "bash", str(Path(spec.project_dir, script))]


def _summary(spec: JobSpec, folder: RunFolder, results: Path) -> dict[str, Any]:
    if spec.scenario == "fixed-seq-len":
        return record_result(spec, folder)
    if spec.serving.workspace and not (results / f"{RESULT_NAME}.json").is_file():  # its logs are always there
        raise JobError(f"The script ended without writing {results / RESULT_NAME}.json.")
    if not any(results.iterdir()):
        raise JobError("The script ended without a result. Have it write one into $RESULT_DIR.")
    return {"results": results.name}


def _inherited() -> dict[str, str]:
    """Leaves out what is set for the runner alone. The safe path would keep a client from importing its neighbours."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    paths = environment.pop("PYTHONPATH", "").split(os.pathsep)
    kept = [path for path in paths if path and not Path(path, "rollcall_runner").is_dir()]
    return environment | ({"PYTHONPATH": os.pathsep.join(kept)} if kept else {})


def _free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise JobError(f"No port from {_PORTS.start} to {_PORTS.stop} is free for the script's server.")
