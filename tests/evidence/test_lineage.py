"""A job with a parent never passes for one that was trained from the start."""

import pytest
from tests.support.runs import ENVIRONMENT, PROVENANCE, evaluation, step_rows, write_run

from rollcall.evidence.gates.comparison import compare
from rollcall.evidence.gates.judge import judge_gate
from rollcall.evidence.run import Run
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


def test_a_gate_judges_an_image_bump_for_each_model_and_names_the_packages(tmp_path):
    def run(image, model):
        known = PROVENANCE | {"image": image, "contents": {"model": model * 40, "image": f"sha256:{image}"}}
        seen = ENVIRONMENT | {"packages": {"vllm": image}}
        rows = step_rows(24, image == "new")
        return write_run(tmp_path / f"{image}-{model}", {}, rows, environment=seen, provenance=known, model=model)

    gate = GATE | {"baseline": {"image": "old"}, "candidate": {"image": "new"}}
    report = judge_gate(gate, [run(image, model) for image in ("old", "new") for model in "ab"])
    assert report.verdict == "pass" and [each.title for each in report.comparisons] == ["model=a", "model=b"]
    assert "package vllm: old against new" in report.comparisons[0].conditions[0].figures


def test_other_code_is_compared_on_request_and_named(tmp_path):
    old = Run(write_run(tmp_path / "old", {}, step_rows(24, False)))
    known = PROVENANCE | {"kit": "e" * 64, "reward": "f" * 64}
    new = Run(write_run(tmp_path / "new", {"on-failure": "stop"}, step_rows(24), provenance=known))
    options = {"kind": "metrics", "require": GATE["require"]}
    assert "--across-code" in compare([[old], [new]], options, []).comparisons[0].conditions[0].rule
    report = compare([[old], [new]], options, [], across_code=True)
    assert report.verdict == "pass"
    assert f"Rollcall's code: {'a' * 12} against {'e' * 12}" in report.comparisons[0].conditions[0].figures
    options["require"] = [{"metric": "rollout/reward_mean", "is": "higher"}]
    assert "two versions of" in compare([[old], [new]], options, [], across_code=True).reason


@pytest.mark.parametrize(("steps", "verdict"), [(0, "pass"), (3, "inconclusive")])
def test_one_seed_tells_two_models_apart_only_where_neither_job_trains(tmp_path, steps, verdict):
    def run(name, right):
        files = {f"samples/eval-{steps:06}.jsonl": evaluation(range(right))}
        return write_run(tmp_path / name, {"from": name}, step_rows(3)[:steps], files)

    gate = {"kind": "paired", "baseline": {"from": "a"}, "candidate": {"from": "b"}}
    assert judge_gate(gate, [run("a", 80), run("b", 120)]).verdict == verdict
