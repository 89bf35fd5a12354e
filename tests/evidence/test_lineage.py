"""A job with a parent never passes for one that was trained from the start."""

import pytest
from tests.support.runs import PROVENANCE, step_rows, write_run

from rollcall.evidence.gates import judge_gate
from rollcall.spec.lineage import Link

GATE = {"kind": "metrics", "baseline": {"logp": "native"}, "candidate": {"logp": "fused"}}
GATE |= {"require": [{"metric": "perf/logprob_s", "is": "lower"}]}
FIXED = Link("continued", "old", 10, ["mine.py changed"])


@pytest.mark.parametrize(
    ("baseline", "candidate", "steps", "reason"),
    [
        (None, Link("extended", "old", 10, ["steps 10 → 24"], ["steps"]), 24, None),
        (None, Link("extended", "old", 10, ["logp native → fused"], ["logp"]), 40, "start: the first step against"),
        (None, FIXED, 40, "the first step against continued at step 10 (mine.py changed)"),
        (None, Link("chained", "old"), 40, "against the model of old"),
        (Link("branched", "one", 10), Link("branched", "other", 10), 40, "step 10 of one against step 10 of other"),
        (FIXED, FIXED, 24, "24 and 24, of 34 needed"),
        (FIXED, FIXED, 34, None),
    ],
)
def test_a_gate_judges_only_the_own_steps_of_jobs_with_one_history(tmp_path, baseline, candidate, steps, reason):
    def run(logp, link):
        known = PROVENANCE | {"lineage": [vars(link)] if link else []}
        return write_run(tmp_path / logp, {"logp": logp}, step_rows(steps, logp == "fused"), provenance=known)

    report = judge_gate(GATE, [run("native", baseline), run("fused", candidate)])
    assert report.verdict == ("inconclusive" if reason else "pass") and (reason or "") in report.reason
