"""Keeps a submission's feeder in Slurm's queue: the small job that queues what the submit limit holds back.

It also ranks a halving's arms and queues those that go on, and calls the script at the sweep's end.

Each run first queues the next one, to start in some minutes. So a run that is killed or fails only delays the sweep.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from rollcall.cluster.host import slurm
from rollcall.cluster.host.site import Site
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.submit import executors
from rollcall.cluster.submit.resources import judge_options
from rollcall.cluster.submit.room import room_for

_LATER = "now+5minutes"
_MOST_AWAITED = 200


class Feeder:
    """Describes a submission's feeder job. `folder`, its first batch, gives the job's name, partition and account."""

    def __init__(self, folder: BatchFolder) -> None:
        self.folder, self._name = folder, slurm.feeder_name(folder.name)
        self.next_id: str | None = None

    def queue_next(self, site: Site, function: Callable[[str], None]) -> None:
        """Queues the next run, unless it is queued already or the limit has no room for it."""
        waiting = (job.slurm_id for job in slurm.own_jobs() if job.name == self._name and job.state == "PENDING")
        self.next_id = next(waiting, None)
        if not self.next_id and room_for(1, batch := self.folder.read(), site):
            options = judge_options(batch) | {"job-name": self._name, "begin": _LATER}
            self.next_id = executors.queue_helper(self.folder, batch, self.folder.feeder, options, function)

    def wake_after(self, slurm_ids: list[str], for_room: bool) -> None:
        """Has the next run start as soon as the whole array of one of these jobs has ended in any way.

        `for_room` has any single job of the user's do.
        """
        ids = dict.fromkeys(each.partition("_")[0] for each in slurm_ids)
        if for_room:
            others = sorted(self.other_jobs(), key=lambda job: job.state != "RUNNING")
            ids = dict.fromkeys([*slurm_ids[: _MOST_AWAITED // 2], *(job.slurm_id for job in others)])
        conditions = [f"afterany:{each}" for each in ids if re.fullmatch(r"[\d_]+", each)][:_MOST_AWAITED]
        slurm.ask("scontrol", "update", f"JobId={self.next_id}", f"Dependency={'?'.join(conditions)}", "StartTime=now")

    def dismiss_next(self) -> None:
        if self.next_id:
            slurm.ask("scancel", "--quiet", f"--name={self._name}", self.next_id)
        self.next_id = None

    @staticmethod
    def other_jobs() -> list[slurm.Queued]:
        """Lists the user's jobs but for the feeders, which would wake each other for ever."""
        return [job for job in slurm.own_jobs() if not job.name.startswith(slurm.feeder_name(""))]
