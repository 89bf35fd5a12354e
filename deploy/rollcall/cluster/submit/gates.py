"""Works out which jobs each gate covers, and which gate a job with `after` waits for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from rollcall.cluster.state.batch import Gate
from rollcall.config.project import Project
from rollcall.registry.resolved import Resolved
from rollcall.spec import UserError
from rollcall.spec.lineage import parent_of
from rollcall.sweep.job import Job, build_jobs
from rollcall.sweep.select import Selection, select
from rollcall.sweep.stages import named_scenario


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
        """Finds the gates of the jobs' whole entries. `continued` maps ids of `jobs` to the jobs that replace them."""
        keys = {job.spec.key for job in jobs if job.gate or job.after or halving_of(job) or _stage_of(job)}
        entire = selection.whole_entries(keys)
        whole = build_jobs(project, select(project, entire), resolved) if entire else jobs
        self.jobs = [continued.get(job.id, job) for job in whole if job.spec.key in keys]
        self.scenarios: dict[tuple[str, str], list[Job]] = {}
        for job in {job.id: job for job in self.jobs}.values():
            self.scenarios.setdefault(_scenario(job), []).append(job)
        self._gates = {
            place: Gate(place[1], its[0].gate, [job.id for job in its], skipped_by, bool(halving_of(its[0])))
            for place, its in self.scenarios.items()
        }
        self.of_selected = [self._gates[place] for place in dict.fromkeys(_scenario(job) for job in jobs if job.gate)]

    def awaited_by(self, job: Job) -> Gate | None:
        """Returns the gate that the job waits for. An unfinished parent comes first, since it passes `after` too."""
        if (link := parent_of(job.spec)) and link.job and link.step is None:
            return Gate(link.job, None, [link.job], gives="model" if link.how == "chained" else "checkpoint")
        if not link and (name := _stage_of(job)):
            if (job.spec.key, name) not in self._gates:  # the rule has reported it, unless the policy turns that off
                raise UserError(f"{job.spec.origin}: `from` names `{name}`, which is no scenario of this entry.")
            return dataclasses.replace(self._gates[job.spec.key, name], rule=None, skipped_by=None, gives="model")
        return self._gates[job.spec.key, job.after] if job.after else None

    def scenario_of(self, job: Job) -> tuple[str, str] | None:
        """Returns the job's scenario if its entry has gates, since such scenarios must not share an array."""
        return place if (place := _scenario(job)) in self._gates else None


def halving_of(job: Job) -> dict[str, Any] | None:
    return job.spec.provenance.get("halving")


def _stage_of(job: Job) -> str | None:
    return named_scenario(job.spec.settings)


def _scenario(job: Job) -> tuple[str, str]:
    return job.spec.key, job.spec.name or job.spec.origin
