"""Says of each halving in a report who stopped where, and what that saved."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rollcall.cluster.host.tails import LineReader, parse_metrics
from rollcall.cluster.state.halvings import END, Halving, Halvings, Standing
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.evidence.report.halving_table import HalvingTable
from rollcall.evidence.usage import gpu_hours_used
from rollcall.wording import plural


class _Cost(NamedTuple):
    steps_saved: int
    hours_saved: float  # estimated from the time of the steps that were made
    hours_used: float


def halving_tables(ledger: Ledger, states: Mapping[str, str]) -> Iterator[HalvingTable]:
    """Yields a table for each halving that has one of the report's jobs, whose states are in `states`.

    It shows no other jobs, since their folders may be more private than the report.
    """
    specs = StoredSpecs(ledger)
    for halving in Halvings(ledger.store).of_any(list(states)):
        arms = [[ledger.jobs[job_id] for job_id in arm if job_id in states] for arm in halving.arms]
        arms = sorted(filter(None, arms), key=lambda jobs: _order(halving, jobs[0].id))
        if not (arms and (spec := specs.get(arms[0][0].id))):
            continue
        costs = [_cost(ledger, specs, halving, jobs) for jobs in arms]
        has_gpus, steps = any(cost.hours_saved for cost in costs), (*halving.rungs, END)
        headings = ["arm", *(f"step {step}" for step in halving.rungs), "end", "outcome", "steps saved"]
        rows = [
            [
                _name(jobs),
                *(_cell(halving.standing(jobs[0].id, step), len(jobs)) for step in steps),
                _outcome(halving, jobs, states),
                f"{cost.steps_saved:,}" if cost.steps_saved else "",
                *[f"{cost.hours_saved:,.2f}" if cost.steps_saved else ""] * has_gpus,
            ]
            for jobs, cost in zip(arms, costs, strict=True)
        ]
        measure = f"{halving.rule.best} {halving.rule.metric}, averaged over seeds; the rank is in brackets"
        title, summary = f"{spec.key} {spec.name}".strip(), _summary(halving, arms, costs)
        yield HalvingTable(title, measure, summary, headings + ["GPU-hours saved"] * has_gpus, rows)


def _cost(ledger: Ledger, specs: StoredSpecs, halving: Halving, jobs: Sequence[JobInfo]) -> _Cost:
    """Sums what an arm has used, and what stopping it has saved."""
    steps_saved, hours_saved, hours_used = 0, 0.0, 0.0
    for job in jobs:
        folder, gpus = ledger.store.run(job.id), spec.gpus if (spec := specs.get(job.id)) else 0
        hours_used += gpu_hours_used(folder, gpus)
        # An arm that was stopped for want of a score has saved nothing: it is blocked, and may yet go on.
        if (stop := halving.stop_of(job.id)) and not stop[0].is_void and not folder.result.exists():
            rows = list(map(parse_metrics, LineReader(folder.metrics).new_lines()))
            left = max((job.steps or 0) - len(rows), 0)
            pace_s = statistics.fmean([row["perf/step_s"] for row in rows if "perf/step_s" in row] or [0])
            steps_saved, hours_saved = steps_saved + left, hours_saved + left * pace_s * gpus / 3600
    return _Cost(steps_saved, hours_saved, hours_used)


def _summary(halving: Halving, arms: Sequence[Sequence[JobInfo]], costs: Sequence[_Cost]) -> str:
    winner = next((jobs for jobs in arms if halving.winner and halving.arm_of[jobs[0].id] == halving.winner.arm), None)
    text = f"The winner is {_name(winner)}." if winner else f"There is no winner {'here' if halving.winner else 'yet'}."
    stopped = sum(bool((stop := halving.stop_of(jobs[0].id)) and not stop[0].is_void) for jobs in arms)
    text += f" {stopped:,} of {plural(len(arms), 'arm')} stopped early"
    steps, hours, used = map(sum, zip(*costs, strict=True))
    if steps:
        planned = sum(job.steps or 0 for jobs in arms for job in jobs)
        text += f", which saved {steps:,} of {planned:,} steps ({steps / planned:.0%})"
    if hours:
        text += f": about {hours:,.2f} GPU-hours at their own pace, against {used:,.2f} that all arms have used"
    return f"{text}."


def _order(halving: Halving, job_id: str) -> list[tuple[bool, float]]:
    standings = [halving.standing(job_id, step) for step in (END, *reversed(halving.rungs))]
    return [(not each, (each and each.rank) or float("inf")) for each in standings]


def _name(jobs: Sequence[JobInfo]) -> str:
    return " ".join(word for word in jobs[0].label.split(" ") if not word.startswith("seed=")) or jobs[0].id


def _cell(standing: Standing | None, seeds: int) -> str:
    if standing is None or standing.rank is None:
        return "unranked" if standing else ""
    fewer = f", {len(standing.jobs)} of {seeds} seeds" if len(standing.jobs) < seeds else ""
    return f"{standing.score:.4g} ({standing.rank}){fewer}"


def _outcome(halving: Halving, jobs: Sequence[JobInfo], states: Mapping[str, str]) -> str:
    if stop := halving.stop_of(jobs[0].id):
        return f"stopped at step {stop[0].step}" + (f": {stop[1].why}" if stop[1].why else "")
    if standing := halving.standing(jobs[0].id, END):
        return "winner" if standing == halving.winner else "finished" + (f": {standing.why}" if standing.why else "")
    return ", ".join(dict.fromkeys(states[job.id] for job in jobs))
