"""A gate that could not pass, whatever its jobs measure, is found before they are queued."""

import pytest

ARMS = "baseline: { lr: 1e-6 }, candidate: { lr: 2e-6 }"
LRS, SEEDS, EVAL = "lr: [1e-6, 2e-6]", "seed: [0, 1, 2]", "eval: { data: { path: held-out.jsonl } }"
BY_REWARD = "baseline: { reward: math }, candidate: { reward: exact }"
SETS = "eval: { sets: { a: { data: { path: held-out.jsonl }, samples-per-prompt: 2, pass-at: [2] } } }"
COMMON = "eval: { data: { path: held-out.jsonl }, reward: math }"


def metrics(metric, relation="higher", arms=ARMS):
    return f"kind: metrics, {arms}, require: [{{ metric: {metric}, is: {relation} }}]"


def configure(project, gate, *rows, awaited=False):
    project.write("held-out.jsonl", '{"prompt": "2 + 2?", "answer": "4"}\n')
    lines = [f"      - {{ gpus: 2, tp: 2, {row} }}" for row in rows] + [f"      gate: {{ {gate} }}"]
    lines += ["    - { after: first, data: { path: prompts.jsonl }, search-space: [{ gpus: 2, tp: 2 }] }"] * awaited
    project.edit("      - { gpus: 2, tp: 2 }", "\n".join(lines))


@pytest.mark.parametrize(
    ("gate", "row", "severity", "words"),
    [
        (f"kind: paired, {ARMS}", f"{LRS}, {SEEDS}, {EVAL}", None, ""),
        (f"kind: paired, {ARMS}", f"{LRS}, {SEEDS}", "blocking", "no `eval.data`"),
        (metrics("eval/reward_mean"), f"{LRS}, {SEEDS}", "blocking", "no `eval.data`"),
        (metrics("eval/a/pass_at_2"), f"{LRS}, {SEEDS}, {SETS}, epochs: 1", None, ""),
        (metrics("eval/a/pass_at_4"), f"{LRS}, {SEEDS}, {SETS}", "blocking", "does not log"),
        (metrics("eval/pass_at_2"), f"{LRS}, {SEEDS}, {SETS}", "blocking", "no held-out set"),
        (metrics("eval/a/reward_mean", arms=BY_REWARD), f"reward: [math, exact], {SEEDS}, {SETS}", "blocking", "exact"),
        (metrics("eval_initial/reward_mean"), f"{LRS}, {SEEDS}, {EVAL}", "blocking", "only at the first step"),
        (f"kind: paired, {BY_REWARD}", f"reward: [math, exact], {SEEDS}, {EVAL}", "blocking", "math against exact"),
        (f"kind: paired, {BY_REWARD}", f"reward: [math, exact], {SEEDS}, {COMMON}", None, ""),
        (
            metrics("rollout/reward_mean", arms=BY_REWARD),
            f"reward: [math, exact], {SEEDS}, {COMMON}",
            "blocking",
            "training scores are of different rewards",
        ),
        (metrics("perf/step_s", "lower", BY_REWARD), "reward: [math, exact]", None, ""),
        (f"kind: kernel, {ARMS}", LRS, "blocking", "against a baseline with logp=native"),
        (f"kind: paired, {ARMS}", f"{LRS}, seed: [0, 1], {EVAL}", "warning", "it has 2 seeds"),
        (metrics("rollout/reward_mean", "not-lower"), f"{LRS}, kl-coef: [0, 0.1, 0.2]", "warning", "it has 1 seed,"),
        (metrics("rollout/reward_mean", "at-least, limit: 0.5"), LRS, None, ""),
        (metrics("perf/step_s", "lower"), f"{LRS}, steps: 8", "warning", "24 steps a job, and one has 8"),
        (metrics("perf/step_s", "lower") + ", last: 25", f"{LRS}, steps: 29", "warning", "30 steps a job"),
        (metrics("perf/step_s", "lower") + ", last: 25", f"{LRS}, steps: 30", None, ""),
        (
            metrics("eval_initial/reward_mean") + ", warm-up: 0, last: 2",
            f"{LRS}, {SEEDS}, {EVAL}",
            "blocking",
            "it judges the last",
        ),
    ],
)
def test_what_the_settings_rule_out(project, gate, row, severity, words):
    configure(project, gate, row)
    found = [(each["rule"], each["severity"], each["line"], words in each["message"]) for each in project.check()]
    assert found == ([("gate-arms", severity, 16, True)] if severity else [])


def test_a_job_without_a_partner(project):
    configure(project, metrics("perf/step_s", "lower"), "lr: 1e-6, seed: [0, 1]", "lr: 2e-6")
    (finding,) = project.check()
    assert "the baseline's job with seed=1 has no partner" in finding["message"]


def test_too_few_seeds_stop_a_scenario_that_is_awaited_and_the_submitted_settings_count(project):
    def severities(**selection):
        findings = project.submission(offline=True, dry_run=True, **selection).findings
        return [each.severity for each in findings if each.rule == "gate-arms"]

    configure(project, f"kind: paired, {ARMS}", f"{LRS}, {EVAL}", awaited=True)
    assert severities() == ["blocking"]
    assert severities(where=[("name", "first")]) == ["warning"]
    assert severities(overrides=[("seed", "[0,1,2]")]) == []
    project.edit(LRS, f"{LRS}, {SEEDS}")
    assert severities(where=[("seed", "0")]) == []
    assert severities(overrides=[("seed", "0")]) == ["blocking"]
