"""Starts a local batch's jobs in turn, as GPUs come free.

submitit's local executor has no queue: it would start every job at once, on the same GPUs.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import tempfile
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING

from rollcall.cluster.node.task import run_local_job
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.config.runner import Runner

if TYPE_CHECKING:
    import submitit

_NO_TIME_LIMIT_MINUTES = 10 * 365 * 24 * 60
Slots = dict[str, IO[bytes]]


def local_devices(runner: Runner) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = [str(number) for number in range(runner.gpus_per_node)] if visible is None else visible.split(",")
    return [device.strip() for device in devices if device.strip() not in ("", "-1")][: runner.gpus_per_node]


def serve(folder: BatchFolder, batch: Batch) -> None:
    waiting = list(range(len(batch.specs)))
    running: list[tuple[submitit.Job[None], Slots]] = []
    while (waiting or running) and folder.path.exists():  # submitit would make a folder that has moved anew
        for job, slots in [each for each in running if each[0].done()]:
            running.remove((job, slots))
            _release(slots)
        cancelled = folder.cancelled()
        waiting = [index for index in waiting if batch.specs[index].id not in cancelled]
        while waiting and (taken := _take_slots(folder, batch)):
            running.append((_start(folder, waiting.pop(0), [name for name in taken if name]), taken))
        time.sleep(0.1)


def _start(folder: BatchFolder, index: int, devices: list[str]) -> submitit.Job[None]:
    import submitit

    executor = submitit.LocalExecutor(folder.path)
    executor.update_parameters(timeout_min=_NO_TIME_LIMIT_MINUTES, stderr_to_stdout=True)
    job = executor.submit(run_local_job, str(folder.path), index, ",".join(devices))
    folder.executor_log(index).symlink_to(job.paths.stdout.name)
    return job


def _take_slots(folder: BatchFolder, batch: Batch) -> Slots | None:
    """Locks a job's GPUs, and a slot among the runner's jobs under the key "". Returns None if any is not free.

    GPUs are shared out among all of this user's projects. The locks are on a local disk, where flock can be trusted.
    """
    runner = batch.runner
    slots: Slots = {}
    for device in local_devices(runner):
        if len(slots) < batch.gpus and (lock := _lock(f"gpu {device}")):
            slots[device] = lock
    if len(slots) == batch.gpus:
        for place in range(runner.max_parallel or max(runner.gpus_per_node, 1)):
            if lock := _lock(f"place {folder.store.root} {runner.name} {place}"):
                return slots | {"": lock}
    _release(slots)
    return None


def _lock(name: str) -> IO[bytes] | None:
    folder = Path(tempfile.gettempdir(), f"rollcall-slots-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    file = (folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]).open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def _release(slots: Slots) -> None:
    for lock in slots.values():
        lock.close()
