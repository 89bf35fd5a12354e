"""Works out which jobs each gate covers, and which gate a job with `after` waits for."""

from __future__ import annotations

import dataclasses
import glob
from collections.abc import Mapping

from rollcall.cluster.state.batch import Gate
from rollcall.config.project import Project
from rollcall.registry.resolved import Resolved
from rollcall.spec.lineage import parent_of
from rollcall.sweep.job import Job, build_jobs
from rollcall.sweep.select import Selection, select


class Gates:
    """Holds the gates that the selected jobs belong to or wait for. Each covers its whole scenario, selected or not."""

    def __init__(
        self,
        project: Project,
        selection: Selection,
        resolved: Resolved,
        jobs: list[Job],
        skipped_by: str | None,
        continued: Mapping[str, Job],
    ) -> None:
        """`continued` has the jobs that take the place of some of `jobs`."""
        keys = {job.spec.key for job in jobs if job.gate or job.after}
        whole = jobs
        if keys and (selection.where or selection.changed):
            entries = dataclasses.replace(selection, keys=[*map(glob.escape, keys)], where=(), changed=False)
            whole = build_jobs(project, select(project, entries), resolved)
        self.jobs = [continued.get(job.id, job) for job in whole if job.spec.key in keys]
        scenarios: dict[tuple[str, str], list[Job]] = {}
        for job in self.jobs:
            scenarios.setdefault(_scenario(job), []).append(job)
        self._gates = {
            place: Gate(place[1], its[0].gate, list(dict.fromkeys(job.id for job in its)), skipped_by)
            for place, its in scenarios.items()
        }
        self.of_selected = [self._gates[place] for place in dict.fromkeys(_scenario(job) for job in jobs if job.gate)]

    def awaited_by(self, job: Job) -> Gate | None:
        """A parent that has yet to end has been through the job's own gate, or waits for it too."""
        if (link := parent_of(job.spec)) and link.job and link.step is None:
            return Gate(link.job, None, [link.job])
        return self._gates[job.spec.key, job.after] if job.after else None

    def scenario_of(self, job: Job) -> tuple[str, str] | None:
        """Returns the job's scenario if its entry has gates, since such scenarios must not share an array."""
        return place if (place := _scenario(job)) in self._gates else None


def _scenario(job: Job) -> tuple[str, str]:
    return job.spec.key, job.spec.name or job.spec.origin
