"""Whether training changed a job's score on its held-out prompts."""

from __future__ import annotations

from rollcall.evidence.outcomes import evaluation_files, outcomes_in
from rollcall.evidence.paired_gate import PairedOutcomes, score_change
from rollcall.evidence.run import Run
from rollcall.evidence.verdict import Condition


def before_and_after(run: Run) -> tuple[int, int, Condition] | None:
    """The prompts, the steps, and its last evaluation against that of the starting model. None if it lacks either."""
    files = evaluation_files(run)
    steps = [int(file.stem.removeprefix("eval-")) for file in files]
    if len(files) < 2 or steps[0]:
        return None
    outcomes = PairedOutcomes.matching([(outcomes_in(files[0]), outcomes_in(files[-1]))])
    change = score_change(outcomes, tests=1)
    return (len({before.prompt for before, _ in outcomes.records}), steps[-1], change) if change else None
