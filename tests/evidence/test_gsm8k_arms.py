import pytest
from benchmarks.gsm8k_arms import judge
from tests.support.runs import step_rows, write_run

from rollcall.evidence.run import Run

pytestmark = pytest.mark.slow


def arm(root, staleness, step_s, right_by_step):
    runs = []
    for seed in range(3):
        rows, files = step_rows(max(right_by_step), seed=seed), {}
        for row in rows:
            row["perf/step_s"] = step_s + seed / 100 - 0.01
        for done, right in right_by_step.items():
            rows[done - 1]["eval/reward_mean"] = right / 100
            samples = [{"messages": ["?"], "answer": n, "reward": float(n < right)} for n in range(100)]
            files[f"samples/eval-{done:06}.jsonl"] = samples
        settings = {"seed": seed, "max-staleness": staleness, "steps": len(rows)}
        runs.append(Run(write_run(root / f"{staleness}-{seed}", settings, rows, files)))
    return runs


@pytest.mark.parametrize(
    ("step_s", "scores", "is_timed", "passes", "says"),
    [
        (1, {2: 10, 4: 15, 8: 20}, True, True, "candidate first reaches it after 8 steps and 8.0 s"),
        (1.5, {2: 10, 4: 15, 8: 20}, True, False, "baseline first reaches it after 4 steps and 8.0 s"),
        (1, {2: 20, 4: 20, 8: 5}, True, False, "candidate first reaches it after 2 steps"),
        (1, {2: 5, 4: 5, 8: 5}, True, False, "candidate never reaches it"),
        (1, {2: 10, 4: 15, 8: 19, 12: 20}, True, True, "candidate first reaches it after 12 steps and 12.0 s"),
        (1, {2: 5, 4: 5, 8: 10, 12: 20}, True, True, "Step for step, which does not count:\nmetrics gate"),
        (1.5, {2: 20, 4: 20, 8: 20, 12: 20}, True, False, "by seed: 15.9 → 17.9 s; 16.0 → 18.0 s; 16.1 → 18.1 s"),
        (1, {2: 10, 4: 15, 8: 20, 12: 20}, False, False, "their times are not judged"),
        (3, {2: 10, 4: 15, 8: 20}, False, True, "their times are not judged"),
    ],
)
def test_a_candidate_must_learn_as_well_and_reach_the_score_sooner(tmp_path, step_s, scores, is_timed, passes, says):
    baseline = arm(tmp_path, 0, 2, {2: 10, 4: 20 if step_s == 1.5 else 15, 8: 20})
    lines, has_passed = judge(baseline, arm(tmp_path, 4, step_s, scores), ["max-staleness", "steps"], 0.04, is_timed)
    assert has_passed == passes
    assert says in "\n".join(lines)
