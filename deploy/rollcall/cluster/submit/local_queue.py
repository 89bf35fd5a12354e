"""Starts a local batch's jobs in turn, as GPUs come free.

submitit's local executor has no queue: it would start every job at once, on the same GPUs.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from rollcall.cluster.node.task import run_local_job
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.submit.local_slots import Line, Slots, release

if TYPE_CHECKING:
    import submitit

_NO_TIME_LIMIT_MINUTES = 10 * 365 * 24 * 60


def serve(folder: BatchFolder, batch: Batch) -> None:
    waiting = list(range(len(batch.specs)))
    running: list[tuple[submitit.Job[None], Slots]] = []
    line = Line(folder.store.root, batch.runner, batch.gpus, folder.record.stat().st_mtime_ns)
    while (waiting or running) and folder.path.exists():  # submitit would make a folder that has moved anew
        for job, slots in [each for each in running if each[0].done()]:
            running.remove((job, slots))
            release(slots)
        cancelled = folder.cancelled()
        waiting = [index for index in waiting if batch.specs[index].id not in cancelled]
        while waiting and (taken := line.take()):
            devices, slots = taken
            running.append((_start(folder, waiting.pop(0), devices), slots))
        if not waiting:
            line.leave()
        time.sleep(0.1)


def _start(folder: BatchFolder, index: int, devices: list[str]) -> submitit.Job[None]:
    import submitit

    executor = submitit.LocalExecutor(folder.path)
    executor.update_parameters(timeout_min=_NO_TIME_LIMIT_MINUTES, stderr_to_stdout=True)
    job = executor.submit(run_local_job, str(folder.path), index, ",".join(devices))
    folder.executor_log(index).symlink_to(job.paths.stdout.name)
    return job
