"""Refuses jobs whose checkpoints would fill the disk, which they would find out only hours after their start."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from rollcall.config.paths import nearest_existing
from rollcall.fit.memory import GIB
from rollcall.spec import RunFolder
from rollcall.sweep.job import Job
from rollcall.wording import plural


def disk_refusals(runs: Path, jobs: list[Job]) -> Iterator[str]:
    """Refuses jobs for which the disk lacks room.

    It counts what each keeps, and one checkpoint that is being written.
    """
    disks = {job.id: job.fit.disk for job in jobs if job.fit}
    kept = sum(max(0, disk.kept - _size(RunFolder(runs / job_id).checkpoints)) for job_id, disk in disks.items())
    needed = kept + max((disk.peak - disk.kept for disk in disks.values()), default=0)
    free = shutil.disk_usage(nearest_existing(runs)).free
    if needed > free:
        yield (
            f"the checkpoints and exports of {plural(len(disks), 'job')} need {needed / GIB:,.0f} GiB, but {runs} has "
            f"{free / GIB:,.0f} free. Select fewer jobs, set `save-interval: 0`, or put ROLLCALL_RUNS on a larger disk."
        )


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("[!.]*/*"))
