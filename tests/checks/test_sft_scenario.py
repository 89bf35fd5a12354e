"""What `check` and `plan` make of an `sft` scenario."""

import pytest
from tests.support.project import KEY

from rollcall.config.schema import settings_group, source

EVAL = "eval: { data: { path: prompts.jsonl } }"
ARMS = "search-space: [{ lr: [1e-5, 2e-5], seed: [0, 1, 2] }]"


def configure(project, *lines, then=()):
    lines = [*lines, *["search-space: [{ seed: 0 }]"] * all("search-space" not in line for line in lines)]
    head = project.read("configs/test-master.yaml").partition("  scenarios:\n")[0]
    text = "  scenarios:\n    sft:\n    - name: first\n      data: { path: prompts.jsonl }\n"
    project.write(
        "configs/test-master.yaml", head + text + "".join(f"      {line}\n" for line in lines) + "".join(then)
    )


def gate(kind="metrics", metric="eval/loss"):
    require = f", require: [{{ metric: {metric}, is: lower }}]" * (kind == "metrics")
    return f"gate: {{ kind: {kind}, baseline: {{ lr: 1e-5 }}, candidate: {{ lr: 2e-5 }}{require} }}"


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        (["reward: math"], "`reward` means nothing to an `sft` scenario"),
        (["rollout: { engine: embedded }"], "`rollout` means nothing"),
        (["algorithm: grpo"], "`algorithm` means nothing"),
        (["search-space: [{ kl-coef: [0, 1] }]"], "`kl-coef` means nothing"),
        (["global-batch-size: 4"], "as `prompts-per-step`"),
        (["eval: { sets: { a: { data: { path: prompts.jsonl }, pass-at: [1] } } }"], "`pass-at` means nothing"),
        (["search-space: [{ data: { mix: [{ path: prompts.jsonl, reward: math }] } }]"], "`reward` means nothing"),
        (["epoch: 2"], "Did you mean `epochs`?"),
        (["steps: 0"], "must be at least 1"),
        (["gpus: 4", "prompts-per-step: 6"], "Make `prompts-per-step` a multiple of 4."),
        (["lr-schedule: { decay: cosine }"], "a decay needs its own `steps`"),
        ([EVAL, ARMS, gate("paired")], "Use `kind: metrics`"),
        ([EVAL, ARMS, gate("kernel")], "Use `kind: metrics`"),
        ([EVAL, ARMS, gate(metric="eval/reward_mean")], "does not log `eval/reward_mean`"),
        ([ARMS, gate()], "has no `eval.data`"),
        ([ARMS, "halving: { at: [10] }"], "or give `metric: train/loss`"),
        ([EVAL, ARMS, "halving: { at: [10], metric: rollout/reward_mean }"], "does not log `rollout/reward_mean`"),
    ],
)
def test_what_cannot_work_is_refused_with_its_line(project, lines, text):
    configure(project, *lines)
    (finding,) = project.check()
    assert text in f"{finding['message']} {finding['fix']}" and finding["line"] >= 13


@pytest.mark.parametrize("last", [gate(), gate(metric="perf/step_s"), "halving: { at: [10] }"])
def test_arms_are_judged_and_ranked_by_their_loss(project, last):
    configure(project, EVAL, ARMS, last)
    assert project.check() == []


def test_a_halving_keeps_the_lowest_loss_unless_it_says_otherwise(project):
    configure(project, EVAL, ARMS, "halving: { at: [10] }")
    rule = project.submission(offline=True, dry_run=True).jobs[0].spec.provenance["halving"]
    assert rule == {"at": [10], "metric": "eval/loss", "best": "lowest"}


def test_an_rl_job_has_the_sft_job_that_it_starts_from_in_its_id(project):
    later = "    rl:\n    - { from: first, data: { path: prompts.jsonl }, search-space: [{ seed: 0 }] }\n"
    configure(project, then=later)
    assert project.check() == []
    first, second = (job["id"] for job in project.plan())
    assert [job["id"] == first for job in project.plan("--set", "reward=exact")] == [True, False]
    configure(project, "lr: 1e-4", then=later)
    assert {first, second}.isdisjoint(job["id"] for job in project.plan())


def test_the_estimate_has_no_engine_and_its_advice_works(project):
    project.edit(
        "gpus-per-node: 8 }\n  boxed", "gpus-per-node: 8, gpu-memory-gib: 80 }\n  boxed", "configs/runners.yaml"
    )
    project.edit("framework: vllm", "framework: sglang")
    project.edit(KEY, other := KEY.replace("vllm", "sglang"))
    project.edit(KEY, other, "perf-changelog.yaml")
    configure(project)
    (finding,) = project.check()
    text = f"{finding['message']} {finding['fix']}"
    assert "cannot fit" in text and not any(word in text for word in ("vLLM", "rollout", "sync"))
    configure(project, *finding["fix"].split("`")[1::2])
    assert project.check() == []
    (job,) = project.submission(offline=True, dry_run=True).jobs
    assert not any(terms.get("vLLM") or terms.get("bucket") for terms in job.fit.memory.phases().values())


def test_each_setting_that_it_shares_is_one_of_rl():
    assert set(source("settings")["definitions"]["sft"]["x-shared"]) <= set(settings_group("rl")["properties"])
