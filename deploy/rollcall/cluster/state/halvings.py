"""Stores each submitted `halving`, and the rankings of its arms.

`N.json` has a halving's rule and its arms' jobs, and the newest one that names a job holds for it. The folder `N` has
its rankings. A step may be ranked again when an arm arrives late; the newer file then repeats what was decided before.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rollcall.cluster.host.records import Damaged, create_record, names_in, numbered, numbers_in, read_record
from rollcall.cluster.host.tails import last_metrics, steps_done
from rollcall.cluster.state.outcomes import read_attempt
from rollcall.cluster.state.store import Store
from rollcall.config.team import make_shared
from rollcall.spec.settings import HalvingSettings
from rollcall.spec.shapes import COUNT, NAME, NUMBER, has_shape, or_null
from rollcall.sweep.readers import Readers, make_folder
from rollcall.sweep.survivors import rungs_of

END = 0  # in the place of a step, for the ranking of the arms that have finished
Arms = list[list[str]]  # each arm's jobs, which differ only in their seeds
_RULE = {"at": [COUNT], "metric?": str, "best?": str, "keep?": lambda keep: isinstance(keep, NUMBER) and 0 < keep <= 1}
_HALVING = {"rule": or_null(_RULE), "arms": [[NAME]]}
_STANDING = {"arm": COUNT, "goes_on": bool, "rank": or_null(COUNT), "score": NUMBER | None, "jobs": [NAME], "why": str}
_RANKING = {
    "step": COUNT,
    "entered": COUNT,
    "standings": [lambda row: has_shape(row, _STANDING) and (row["rank"] is None or row["score"] is not None)],
}


class Standing(NamedTuple):
    arm: int
    goes_on: bool
    score: float | None  # None where it is not finite, or was never measured
    rank: int | None
    jobs: list[str]  # those that were scored, best first
    why: str  # the reason, if it has no rank


class Ranking(NamedTuple):
    step: int
    entered: int
    standings: dict[int, Standing]

    @property
    def is_void(self) -> bool:
        """Says whether no arm could go on, which is the fault of the metric or of all arms."""
        return not any(each.goes_on for each in self.standings.values())

    def text_of(self, standing: Standing) -> str:
        place = f"at step {self.step}" if self.step != END else "at the end"
        if standing.rank is None:
            return f"unranked {place}: {standing.why}"
        return f"ranked {standing.rank} of {self.entered} {place}, with {standing.score:.4g}"


class Halving:
    def __init__(self, store: Store, number: int, rule: Mapping[str, Any] | None, arms: Arms) -> None:
        """A halving without a rule only frees its jobs from an earlier one."""
        self.number, self.rule, self.arms = number, HalvingSettings(rule or {"at": []}), arms
        self.rungs = rungs_of(self.rule)
        self.arm_of = {job_id: arm for arm, jobs in enumerate(arms) for job_id in jobs}
        self._store, self._folder = store, store.halvings / f"{number:08}"

    @functools.cached_property
    def rankings(self) -> dict[int, Ranking]:
        """Holds the newest ranking of each step. A damaged one is left out, and so is made again."""
        found: dict[int, Ranking] = {}
        with suppress(PermissionError):
            for name in sorted(names_in(self._folder)):
                with suppress(Damaged, TypeError):
                    if record := read_record(self._folder / name, _RANKING):
                        standings = {each.arm: each for each in (Standing(**row) for row in record["standings"])}
                        found[record["step"]] = Ranking(record["step"], record["entered"], standings)
        return found

    def next_ranking(self) -> int:
        """Returns the number to `record` under. Ask before reading `rankings`, so that a stale view loses the race."""
        number = max(numbers_in(self._folder), default=0)
        vars(self).pop("rankings", None)
        return number + 1

    def record(self, number: int, ranking: Ranking, readers: Readers | None) -> None:
        """Stores a ranking, unless another process has stored one under this number."""
        make_folder(self._folder, readers)
        standings = [each._asdict() for each in ranking.standings.values()]
        create_record(numbered(self._folder, number), ranking._asdict() | {"standings": standings})

    def standing(self, job_id: str, step: int) -> Standing | None:
        return ranking.standings.get(self.arm_of[job_id]) if (ranking := self.rankings.get(step)) else None

    def stop_of(self, job_id: str) -> tuple[Ranking, Standing] | None:
        """Returns where the job's arm was stopped, if it was."""
        for step in self.rungs:
            if (standing := self.standing(job_id, step)) and not standing.goes_on:
                return self.rankings[step], standing
        return None

    def rung_of(self, job_id: str) -> int | None:
        """Returns the step at which the job is to pause next, or has paused."""
        done = self.steps_done(job_id)
        return next((step for step in self.rungs if step >= done and not self.standing(job_id, step)), None)

    def has_reached(self, job_id: str, step: int) -> bool:
        """Says whether the job has made the step, and the evaluation that ranks it there."""
        row = last_metrics(self._store.run(job_id).metrics)
        if row.get("step", -1) + 1 != step:
            return bool(row.get("step", -1) + 1 > step)
        return self.rule.metric in row or read_attempt(self._store.run(job_id).root).get("paused_at") == step

    def may_run(self, job_id: str) -> bool:
        rung = self.rung_of(job_id)
        return not self.stop_of(job_id) and not (rung and self.has_reached(job_id, rung))

    def steps_done(self, job_id: str) -> int:
        return steps_done(self._store.run(job_id).metrics)

    @property
    def winner(self) -> Standing | None:
        """Returns the arm that ranks first at the end. Of arms that tie, the first in the config wins."""
        standings = self.rankings[END].standings.values() if END in self.rankings else ()
        return min((each for each in standings if each.rank == 1), default=None)

    def awaits_end(self, job_id: str) -> bool:
        return not self.stop_of(job_id) and not self.standing(job_id, END)

    def last_word(self, job_id: str) -> str | None:
        """Says how the arm of a job that has finished came out."""
        if not (standing := self.standing(job_id, END)):
            return None
        return ("winner, " if standing == self.winner else "") + self.rankings[END].text_of(standing)

    def has_rule(self, rule: Mapping[str, Any]) -> bool:
        other = HalvingSettings(rule)
        ours, theirs = ((each.metric, rungs_of(each), each.keep, each.best) for each in (self.rule, other))
        return ours == theirs


class Halvings:
    """Finds each job's halving, reading each file at most once. Make a new instance to see newer files."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._of_job: dict[str, Halving] = {}
        self._unread = self._newest_first()

    def of(self, job_id: str) -> Halving | None:
        return halving if (halving := self._newest(job_id)) and halving.rungs else None

    def of_any(self, job_ids: Sequence[str]) -> list[Halving]:
        return list(dict.fromkeys(filter(None, map(self.of, job_ids))))

    def knows(self, job_id: str) -> bool:
        return self._newest(job_id) is not None

    def holding(self, rule: Mapping[str, Any], arms: Arms) -> Halving | None:
        """Returns the halving that has just this rule and these arms, if it still holds for all of their jobs."""
        halving, *others = {self.of(job_id) for jobs in arms for job_id in jobs}
        if not halving or others or not halving.has_rule(rule):
            return None
        return halving if sorted(map(sorted, halving.arms)) == sorted(map(sorted, arms)) else None

    def _newest(self, job_id: str) -> Halving | None:
        while job_id not in self._of_job and (halving := next(self._unread, None)):
            self._of_job = dict.fromkeys(halving.arm_of, halving) | self._of_job
        return self._of_job.get(job_id)

    def _newest_first(self) -> Iterator[Halving]:
        for number in reversed(numbers_in(self._store.halvings)):
            halving = None
            with suppress(Damaged, TypeError, AttributeError):
                if record := read_record(numbered(self._store.halvings, number), _HALVING):
                    halving = Halving(self._store, number, record["rule"], record["arms"])
            if halving:
                yield halving


def record_halving(store: Store, rule: Mapping[str, Any] | None, arms: Arms) -> None:
    """Stores a halving for these jobs, unless an equal one holds for them already."""
    while True:
        number = max(numbers_in(store.halvings), default=0) + 1
        if rule and Halvings(store).holding(rule, arms):
            return
        make_shared(store.halvings)
        if create_record(numbered(store.halvings, number), {"rule": rule, "arms": arms}):
            return
