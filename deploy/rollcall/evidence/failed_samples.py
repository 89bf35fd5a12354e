"""Counts the samples whose reward or environment failed. They have no score, and too many rule out a verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rollcall.evidence import run as metric
from rollcall.evidence.arms import Pair
from rollcall.evidence.evaluations import evaluation_files, of_set, read_sets
from rollcall.evidence.rescoring import samples_per_step
from rollcall.evidence.run import Run
from rollcall.evidence.verdict import INCONCLUSIVE, PASS, Condition
from rollcall.spec.settings import GateSettings

MOST_FAILED = 0.05


class Failed(NamedTuple):
    failed: int
    samples: int


def failed_in_training(run: Run) -> Failed:
    count = sum(_counts(run, name).sum() for name in metric.FAILURES)
    return Failed(int(count), max(int(count), run.steps_done * samples_per_step(run.settings)))


def failed_in_evaluations(run: Run, every: bool = False, name: str = "") -> Failed:
    """Counts in the last evaluation, or in `every` one. A file is not read if the metrics show no failure in it."""
    files, count, size = evaluation_files(run), 0, 0
    judged = sorted(files) if every else sorted(files)[-1:]
    for done in judged:
        logged = run.column(metric.EVAL_FAILURES)[done - 1 : done] if done else run.column(metric.FAILURES_BEFORE)[:1]
        if logged.filled(1).tolist() != [0]:
            evaluation = of_set(read_sets(run, files[done]), name)
            count, size = count + evaluation.failed, len(evaluation.scores)
    return Failed(count, size * len(judged))


def failed_samples(pairs: Sequence[Pair], gate: GateSettings) -> Iterator[Condition]:
    """Judges the share of samples that failed.

    Training samples count for every gate: a model that was denied its rewards has not had its chance to learn.
    """
    every = any(each.metric.startswith("eval") for each in gate.require or ())
    runs = [(role, run) for pair in pairs for role, run in pair._asdict().items()]
    found = {
        "training": [failed_in_training(run) for _, run in runs],
        "held-out": [failed_in_evaluations(run, every) for _, run in runs],
    }
    for name in dict.fromkeys(measure.set for _, run in runs for measure in run.measures if measure.set):
        found[f"held-out {name}"] = [failed_in_evaluations(run, every, name) for _, run in runs]
    totals = {where: [sum(each.failed for each in its[side::2]) for side in (0, 1)] for where, its in found.items()}
    if not any(map(any, totals.values())):
        return
    figures = "; ".join(f"{where} {both[0]:,} → {both[1]:,}" for where, both in totals.items() if any(both))
    share, most, where, role, job = max(
        (each.failed / max(each.samples, 1), each, where, role, run.id)
        for where, its in found.items()
        for each, (role, run) in zip(its, runs, strict=True)
    )
    figures += f"; the most in {role} {job}: {most.failed:,} of {most.samples:,} {where} samples, {share:.1%}"
    rule = f"they have no score, and at most {MOST_FAILED:.0%} of a job's training or held-out samples may fail"
    values = {where.replace("-", "_"): dict(zip(Pair._fields, both, strict=True)) for where, both in totals.items()}
    yield Condition("failed samples", PASS if share <= MOST_FAILED else INCONCLUSIVE, figures, rule, values)


def _counts(run: Run, name: str) -> np.ndarray:
    return np.asarray(np.nan_to_num(run.column(name).filled(0)).clip(0, 2**32))
