"""Starts the runner on one node of a job, in its container if it has one."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from rollcall.cluster.host import slurm
from rollcall.cluster.host.children import Command
from rollcall.cluster.host.team_umask import team_umask
from rollcall.cluster.images.compile_folders import compile_folders
from rollcall.cluster.images.container import RUNNER_VARIABLES, container_of
from rollcall.cluster.images.environment import site_environment, variables_of
from rollcall.cluster.images.machine import amd_devices
from rollcall.cluster.images.preparation import Worker, prepare
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.failures import Failure
from rollcall.cluster.state.snapshot import SnapshotFolder
from rollcall.cluster.state.store import Store
from rollcall.fit.exposure import SHARED_NETWORK_VARIABLE
from rollcall.spec import JobSpec
from rollcall.spec.claims import CLAIM_VARIABLE
from rollcall.spec.masking import NAMED_VARIABLE
from rollcall.spec.meeting import Meeting


def enter(batch: Batch, run: Path) -> None:
    """Sets up this process for the batch's work. The runner inherits it."""
    os.umask(team_umask(run))
    os.environ[NAMED_VARIABLE] = " ".join(batch.runner.env)
    os.environ[SHARED_NETWORK_VARIABLE] = "" if batch.runner.private_network else "1"
    os.environ.pop(CLAIM_VARIABLE, None)  # of a job that submitted this one
    if "ROCR_VISIBLE_DEVICES" in os.environ and batch.runner.executor == "slurm" and amd_devices():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Slurm may set both, and HIP would apply one after the other


def runner_command(
    store: Store, batch: Batch, spec: JobSpec, meeting: Meeting, node: int, worker: Worker
) -> Command | Failure:
    """Returns the command that starts the runner. `worker` first prepares the image, unless it is ready."""
    setup = SnapshotFolder(Path(batch.snapshot)).setup(batch.runner)
    with site_environment(setup, variables_of(batch.runner, spec), Path(spec.project_dir)):
        os.umask(team_umask())  # HF_HOME may be another now
        return _command(store, batch, spec, meeting, node, worker)


def _command(
    store: Store, batch: Batch, spec: JobSpec, meeting: Meeting, node: int, worker: Worker
) -> Command | Failure:
    run, snapshot = store.run(spec.id).root, SnapshotFolder(Path(batch.snapshot))
    arguments = ["-m", "rollcall_runner", str(run), f"--meeting={meeting.name}"]
    if spec.nodes > 1:
        arguments += [f"--node={node}", f"--address={slurm.own_address()}"]
    if not batch.runner.uses_container:
        python_path = os.pathsep.join(filter(None, [str(snapshot.code), os.environ.get("PYTHONPATH")]))
        caches = compile_folders(store, batch.runner, "host")
        environment = {name: str(folder) for name, folder in caches.items()} | os.environ
        return Command([sys.executable, *arguments], {**environment, **RUNNER_VARIABLES, "PYTHONPATH": python_path})
    container = container_of(store, batch, spec.image)
    if problem := prepare(container, worker):
        return problem
    read_only = [path for path in (Path(batch.project), snapshot.root) if path.exists()]
    return container.runner_command(spec, run, snapshot.code, read_only, arguments)
