"""Judges whether training changed an arm's score on its held-out problems."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rollcall.evidence.evaluations import Evaluation, evaluation_files, read_sets
from rollcall.evidence.failed_samples import MOST_FAILED
from rollcall.evidence.gates.held_out_gate import survives_failures
from rollcall.evidence.held_out import HeldOut, Seeds
from rollcall.evidence.run import Run
from rollcall.evidence.verdict import BETTER, WORSE, Condition
from rollcall.wording import plural


class Learning(NamedTuple):
    arm: str
    jobs: list[str]
    left_out: list[str]  # the arm's jobs that have no two evaluations to read
    prompts: int
    steps: int
    failed_samples: int
    change: Condition
    set: str = ""  # among `eval.sets`
    pass_at: int = 0  # 0 for the mean reward

    @property
    def text(self) -> str:
        seeds = plural(len(self.jobs) + len(self.left_out), "seed")
        scope = f"{len(self.jobs):,} of {seeds}" if self.left_out else seeds
        scope += f", {plural(self.prompts, 'held-out prompt')}{f' of {self.set}' * bool(self.set)}"
        scope += f", before and after {plural(self.steps, 'step')}"
        failed = f"; {plural(self.failed_samples, 'failed sample')}" if self.failed_samples else ""
        return f"{scope}: {self.change.name} {self.change.figures}{failed}"


def is_evaluated_twice(run: Run) -> bool:
    files = evaluation_files(run)
    return len(files) > 1 and 0 in files


def common_steps(runs: Sequence[Run]) -> int:
    """Returns the steps of the last evaluation that all runs have, so that a seed which ended early counts."""
    return max(set.intersection(*(set(evaluation_files(run)) for run in runs)))


def before_and_after(run: Run, steps: int) -> tuple[dict[str, Evaluation], dict[str, Evaluation]]:
    files = evaluation_files(run)
    return read_sets(run, files[0]), read_sets(run, files[steps])


def learned(seeds: Seeds, arms: int, outdated: str = "", k: int = 0) -> tuple[int, int, Condition] | None:
    """Returns the problems, failed samples and change. The `arms` share the risk, since the best gets picked."""
    scores, every = HeldOut.of(seeds, k), [evaluation for both in seeds for evaluation in both]
    if not scores.paired.any():
        return None
    change = scores.change(arms, f"it is outdated: {outdated}" if outdated else "")
    if any(each.failed > MOST_FAILED * len(each.scores) for each in every):
        change = scores.change(arms, f"over {MOST_FAILED:.0%} of an evaluation's samples failed")
    elif (finding := change.values["finding"]) in (BETTER, WORSE) and not survives_failures(seeds, arms, finding, k):
        change = scores.change(arms, "the samples that failed could undo it")
    return int(scores.paired.any(0).sum()), sum(each.failed for each in every), change
