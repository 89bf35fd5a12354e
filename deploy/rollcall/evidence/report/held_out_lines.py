"""Answers "did training help?" with a line for each drawn arm and held-out measure, over all seeds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rollcall.checks.gate_needs import HELD_OUT
from rollcall.evidence.comparable import reward_of
from rollcall.evidence.evaluations import of_set, tested_measures
from rollcall.evidence.gates.learning import Learning, before_and_after, common_steps, is_evaluated_twice, learned
from rollcall.evidence.report.jobs import Job
from rollcall.evidence.run import Run
from rollcall.spec import UserError


def held_out_lines(arms: Mapping[str, list[Job]], drawn: int) -> Iterator[Learning]:
    """Yields the lines of the first `drawn` arms.

    The arms that are not drawn count in the correction too, since the drawn ones are the best of them.
    """
    seeds = {arm: _seeds(jobs) for arm, jobs in arms.items()}
    tests = sum(len(tested_measures(runs)) for runs in seeds.values())
    for arm, runs in list(seeds.items())[:drawn]:
        if runs:
            yield from _lines(arm, arms[arm], runs, tests)


def _seeds(jobs: list[Job]) -> dict[Run, Job]:
    """Picks one run for each seed, all scored by one reward."""
    runs = {job.run: job for job in jobs if job.run and not job.is_damaged and is_evaluated_twice(job.run)}
    alike = [run for run in runs if reward_of(run, HELD_OUT) == reward_of([*runs][-1], HELD_OUT)]
    return {run: runs[run] for run in {str(run.spec.setting("seed")): run for run in alike}.values()}


def _lines(arm: str, jobs: list[Job], runs: dict[Run, Job], tests: int) -> Iterator[Learning]:
    steps, read = common_steps(list(runs)), {}
    for run, job in runs.items():
        try:
            read[run] = before_and_after(run, steps)
        except (UserError, OSError) as error:
            job.note = job.note or f"Its evaluations cannot be read: {error}"
    outdated = next((run.outdated for run in read if run.outdated), "")
    covered = {str(run.spec.setting("seed")) for run in read}
    left_out = [job.id for job in jobs if job.run and str(job.run.spec.setting("seed")) not in covered]
    for measure in tested_measures(read) if steps else ():
        seeds = [(of_set(before, measure.set), of_set(after, measure.set)) for before, after in read.values()]
        if found := learned(seeds, tests, outdated, measure.k):
            problems, failed, change = found
            yield Learning(arm, [run.id for run in read], left_out, problems, steps, failed, change, *measure)
