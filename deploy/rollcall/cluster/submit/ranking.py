"""Ranks a halving's arms once all that can have reached a step. Any process may do so at any time."""

from __future__ import annotations

import math
from collections.abc import Mapping

from rollcall.cluster.host.tails import LineReader, parse_metrics
from rollcall.cluster.state.halvings import END, Halving, Ranking, Standing
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import JobState, current_states
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.sweep.readers import narrowest
from rollcall.sweep.survivors import mean_of, ranks_of, score_of, survivors

States = Mapping[str, JobState]


def rank_arms(ledger: Ledger, halving: Halving) -> None:
    """Records every ranking that is due. An arm whose jobs have all ended short of a step is not waited for."""
    jobs = [ledger.jobs[job_id] for job_id in halving.arm_of if job_id in ledger.claims]
    states = {state.job.id: state for state in current_states(ledger, jobs)}
    entered = sorted({halving.arm_of[job_id] for job_id in states})
    for step in (*halving.rungs, END):
        own = {job_id: state for job_id, state in states.items() if halving.arm_of[job_id] in entered}
        arrived = {job_id: state for job_id, state in own.items() if _has_arrived(halving, state, step)}
        if any(state.active and job_id not in arrived for job_id, state in own.items()):
            return
        present = {halving.arm_of[job_id] for job_id, state in arrived.items() if state.state != "cancelled"}
        while True:
            number, before = halving.next_ranking(), halving.rankings.get(step)
            decided = before.standings if before else {}
            if not (new := sorted(present - decided.keys())):
                break
            standings = [_scored(ledger, halving, arm, step, arrived, own) for arm in new]
            specs = filter(None, map(StoredSpecs(ledger).get, states))
            readers = narrowest(spec.provenance.get("readers") for spec in specs)
            halving.record(number, _ranked(halving, step, len(entered), decided, standings), readers)
        entered = [arm for arm in entered if arm in decided and decided[arm].goes_on]


def _has_arrived(halving: Halving, state: JobState, step: int) -> bool:
    return state.state == "succeeded" or (step != END and halving.has_reached(state.job.id, step))


def _scored(ledger: Ledger, halving: Halving, arm: int, step: int, arrived: States, states: States) -> Standing:
    """Averages over the seeds that have arrived. One that stopped as sick counts against its arm, as a NaN does."""
    rule, scores = halving.rule, {}
    for job_id in filter(arrived.__contains__, halving.arms[arm]):
        lines = LineReader(ledger.store.run(job_id).metrics).new_lines()
        rows = [row for row in map(parse_metrics, lines) if row and (step == END or row["step"] < step)]
        if (score := score_of(rule, rows)) is not None:
            scores[job_id] = score
    seeds = [states[job_id] for job_id in halving.arms[arm] if job_id in states]
    if any(each.failure and each.failure.kind == "sick" and (step == END or each.step <= step) for each in seeds):
        return Standing(arm, False, None, None, [], "one of its seeds stopped as sick")
    if not scores and step != END and any(halving.steps_done(job_id) > step for job_id in halving.arms[arm]):
        return Standing(arm, True, None, None, [], "it had passed this step without the measure")
    if not math.isfinite(mean := mean_of(list(scores.values())) if scores else math.nan):
        return Standing(arm, False, None, None, [], f"its {rule.metric} is {'no number' if scores else 'not logged'}")
    return Standing(arm, False, mean, None, sorted(scores, key=scores.__getitem__, reverse=rule.best == "highest"), "")


def _ranked(halving: Halving, step: int, entered: int, decided: Mapping[int, Standing], new: list[Standing]) -> Ranking:
    """Ranks a rung's new arms with those already decided. A late arm may go on too, and earlier decisions stand."""
    every = [*decided.values(), *new]
    scores = {each.arm: each.score for each in every if each.score is not None}
    ranks, going_on = ranks_of(halving.rule, scores), survivors(halving.rule, scores, entered)
    standings = {
        each.arm: each._replace(
            rank=ranks.get(each.arm), goes_on=each.goes_on or (each.arm in going_on and each.arm not in decided)
        )
        for each in every
    }
    return Ranking(step, entered, standings)
