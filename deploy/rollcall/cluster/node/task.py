"""Holds the functions that submitit calls on a node, from a copy of the code that queued the job."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from rollcall.cluster.host import slurm
from rollcall.cluster.images.container import container_of
from rollcall.cluster.images.environment import site_environment, variables_of
from rollcall.cluster.images.preparation import LogWorker, prepare
from rollcall.cluster.node.attempt import Attempt
from rollcall.cluster.node.follower import Follower
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.snapshot import SnapshotFolder
from rollcall.spec.signals import keep_interrupts


def run_slurm_job(batch_path: str) -> None:
    folder = BatchFolder(Path(batch_path))
    if not folder.confirm(slurm.own_id().partition("_")[0]):
        return
    index, node = (int(os.environ.get(name, "0")) for name in ("SLURM_ARRAY_TASK_ID", "SLURM_NODEID"))
    attempt = f"{folder.name}-{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    (Follower(folder, index, node, attempt) if node else Attempt(folder, index, slurm.own_id(), attempt)).run()


def run_local_job(batch_path: str, index: int, devices: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = devices  # submitit knows GPUs only by number, not by UUID
    Attempt(BatchFolder(Path(batch_path)), index, None, os.urandom(6).hex()).run()


def run_import_job(batch_path: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # submitit would ignore a cancellation
    keep_interrupts()
    folder = BatchFolder(Path(batch_path))
    batch = folder.read()
    snapshot, worker = SnapshotFolder(Path(batch.snapshot)), LogWorker(folder.path / "import" / "0.log")
    with site_environment(snapshot.setup(batch.runner), variables_of(batch.runner), snapshot.project):
        for image in batch.images:
            if problem := prepare(container_of(folder.store, batch, image), worker):
                sys.exit(problem.message)
