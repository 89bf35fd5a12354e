"""Picks the steps of a pair of runs that a gate judges, and checks that there are enough, each with its metrics."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rollcall.checks.gate_needs import MIN_STEPS, WARM_UP
from rollcall.evidence.arms import Pair
from rollcall.evidence.figures import amount
from rollcall.evidence.intervals import FEWEST_VALUES
from rollcall.evidence.objects import read_rows
from rollcall.evidence.run import Run
from rollcall.evidence.verdict import FAIL, INCONCLUSIVE, PASS, Condition


@dataclass
class Steps:
    pair: Pair
    min_steps: int = MIN_STEPS
    warm_up: int = WARM_UP
    last: int | None = None

    def __post_init__(self) -> None:
        """Adds the steps that a parent trained with other settings to the warm-up, so that they do not count."""
        foreign = max(run.foreign_steps for run in self.pair)
        self.min_steps, self.warm_up = self.min_steps + foreign, self.warm_up + foreign

    def enough(self) -> Condition:
        rule = f"at least {self.min_steps} steps a run, the first {self.warm_up} dropped"
        rule += f"; the last {self.last} of each are compared" if self.last else ""
        done = [run.steps_done for run in self.pair]
        verdict = PASS if min(done) >= max(self.min_steps, self.warm_up + 1) else INCONCLUSIVE
        figures = f"{done[0]} and {done[1]}, of {self.min_steps} needed"
        return Condition("steps", verdict, figures, rule, dict(zip(Pair._fields, done, strict=True)))

    def finite(self, metrics: Iterable[str], in_words: str = "") -> Condition:
        """Requires finite values of these metrics at every step.

        Warm-up steps count too. Only `eval` metrics and those of a mix's source may skip steps.
        """
        names = list(dict.fromkeys(metrics))
        rule = f"every step has a finite {in_words or ', '.join(names)}"
        for role, run in reversed(self.pair._asdict().items()):
            for name in names:
                column = run.column(name)
                if (broken := np.flatnonzero(~np.isfinite(column.filled(0)))).size:
                    figures = f"the {role}'s {name} is {column[broken[0]]} at step {broken[0] + 1}"
                    return Condition("finite metrics", FAIL if role == "candidate" else INCONCLUSIVE, figures, rule)
        for role, run in self.pair._asdict().items():
            for name in names:
                missing = np.flatnonzero(np.ma.getmaskarray(run.column(name)))
                if len(missing) == run.steps_done:
                    return Condition(
                        "finite metrics", INCONCLUSIVE, f"the {role} has no {name}{_hint(run, name)}", rule
                    )
                if missing.size and not re.match("eval|rollout/.*/", name):
                    figures = f"the {role} lacks {name} at step {missing[0] + 1}"
                    return Condition("finite metrics", INCONCLUSIVE, figures, rule)
        return Condition("finite metrics", PASS, "throughout both runs", rule, {"metrics": names})

    def windows(self) -> list[range]:
        """Returns the baseline's and the candidate's steps that are paired, counted from 0."""
        done = [run.steps_done for run in self.pair]
        return [range(end - self.last, end) if self.last else range(self.warm_up, min(done)) for end in done]

    def judged(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the baseline's and the candidate's values, step by step."""
        both = zip(self.pair, self.windows(), strict=True)
        baseline, candidate = (run.column(metric)[steps.start : steps.stop] for run, steps in both)
        present = ~(np.ma.getmaskarray(baseline) | np.ma.getmaskarray(candidate))
        return baseline.data[present], candidate.data[present]


def means(metric: str, baseline: np.ndarray, candidate: np.ndarray) -> str:
    return f"{amount(metric, baseline.mean())} → {amount(metric, candidate.mean())}"


def too_few(values: int) -> str:
    return f"{values} values after the warm-up, and an interval needs {FEWEST_VALUES}"


def _hint(run: Run, name: str) -> str:
    import difflib

    known = next((row for _, row in read_rows(run.folder.metrics)), {})
    return "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1, 0.8))
