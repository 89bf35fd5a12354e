"""The report's answer to "did training help?": a line for each arm that is drawn, over all of its seeds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rollcall.checks.gate_needs import HELD_OUT
from rollcall.evidence.comparable import reward_of
from rollcall.evidence.learning import Learning, before_and_after, common_steps, is_evaluated_twice, learned
from rollcall.evidence.report.jobs import Job
from rollcall.evidence.run import Run
from rollcall.spec import UserError


def held_out_lines(arms: Mapping[str, list[Job]], drawn: int) -> Iterator[Learning]:
    """The arms that are not drawn count in the correction too, since the drawn ones are the best of them."""
    seeds = {arm: _seeds(jobs) for arm, jobs in arms.items()}
    tests = sum(map(bool, seeds.values()))
    for arm, runs in list(seeds.items())[:drawn]:
        if runs and (line := _line(arm, arms[arm], runs, tests)):
            yield line


def _seeds(jobs: list[Job]) -> dict[Run, Job]:
    """Picks one run for each seed, all scored by one reward."""
    runs = {job.run: job for job in jobs if job.run and not job.is_damaged and is_evaluated_twice(job.run)}
    alike = [run for run in runs if reward_of(run, HELD_OUT) == reward_of([*runs][-1], HELD_OUT)]
    return {run: runs[run] for run in {str(run.spec.setting("seed")): run for run in alike}.values()}


def _line(arm: str, jobs: list[Job], runs: dict[Run, Job], tests: int) -> Learning | None:
    steps, read = common_steps(list(runs)), {}
    for run, job in runs.items():
        try:
            read[run] = before_and_after(run, steps)
        except (UserError, OSError) as error:
            job.note = job.note or f"Its evaluations cannot be read: {error}"
    outdated = next((run.outdated for run in read if run.outdated), "")
    if not (steps and read and (found := learned(list(read.values()), tests, outdated))):
        return None
    covered = {str(run.spec.setting("seed")) for run in read}
    left_out = [job.id for job in jobs if job.run and str(job.run.spec.setting("seed")) not in covered]
    problems, failed, change = found
    return Learning(arm, [run.id for run in read], left_out, problems, steps, failed, change)
