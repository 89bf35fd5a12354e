"""Formats jobs' symptoms as plain text."""

from __future__ import annotations

from collections.abc import Sequence

from rollcall.cluster.state.states import JobState
from rollcall.cluster.state.store import Store
from rollcall.evidence.symptoms import symptoms_in
from rollcall.fit.symptoms import SYMPTOMS, Episode
from rollcall.wording import inert, plural

_MOST_JOBS = 5  # for each symptom


class Symptoms:
    """Reads a job's symptoms once for each of its steps, since a live table asks several times a second."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, tuple[int, list[Episode]]] = {}

    def of(self, state: JobState) -> list[Episode]:
        job_id = state.job.id
        if state.step and self._known.get(job_id, (0,))[0] != state.step:
            self._known[job_id] = state.step, symptoms_in(f"{self._store.root}/{job_id}")
        return self._known[job_id][1] if state.step else []

    def text(self, states: Sequence[JobState]) -> str:
        """Gives each symptom's advice once. Where `stop-on` has ended a job, its failure tells of that symptom."""
        found: dict[str, list[str]] = {name: [] for name in SYMPTOMS}
        for state in states:
            for each in self.of(state):
                if not (state.failure and each.text in state.failure.message):
                    job = " ".join(filter(None, [state.job.id, state.job.label]))
                    found[each.symptom].append(f"  {job}: {each.text}: {each.figures}")
        lines = []
        for name, its in found.items():
            more = [f"  ... and {plural(len(its) - _MOST_JOBS, 'more', 'more')}"] * (len(its) > _MOST_JOBS)
            lines += [*its[:_MOST_JOBS], *more, f"    {SYMPTOMS[name].advice}"] if its else []
        return inert("\n".join(["Symptoms:", *lines])) if lines else ""
