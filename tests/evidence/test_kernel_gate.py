import json
import math
import shutil

import pytest
from tests.support.runs import ENVIRONMENT, KERNEL_GATE, PROVENANCE, fixed_samples, kernel_pair

from rollcall.evidence.gates.judge import judge_gate

FALLBACKS, GAP = "train/rl_kernel_fallback_count", "train/rollout_logprob_abs_diff"


def judged(folders, gate=KERNEL_GATE):
    report = judge_gate(gate, folders)
    json.dumps(report.to_json(), allow_nan=False)
    assert "\n" not in report.reason
    return report.verdict, report.reason


def test_a_faster_and_exact_kernel_passes_with_every_condition_shown(tmp_path):
    report = judge_gate(KERNEL_GATE, kernel_pair(tmp_path))
    assert report.verdict == "pass"
    assert "VRAM 32.00 GiB → 22.40 GiB, -30.0%" in report.reason
    conditions = {each["name"]: each for each in report.to_json()["comparisons"][0]["conditions"]}
    assert set(conditions) >= {"steps", "finite metrics", "no fallback", "fused path live", "reward", "gradient error"}
    time = conditions["log-prob time or peak VRAM"]["values"]["time_change"]
    assert time["low"] < -0.4 < time["high"]


@pytest.mark.parametrize(
    ("time_ratio", "memory_ratio", "deviation", "verdict"),
    [
        (0.8, 1.0, 0.02, "pass"),
        (1.5, 0.9, 0.02, "pass"),
        (1.2, 0.99, 0.02, "fail"),
        (0.99, 1.0, 0.001, "fail"),
        (0.9, 1.0, 0.2, "inconclusive"),
    ],
)
def test_time_or_memory_must_be_clearly_lower(tmp_path, time_ratio, memory_ratio, deviation, verdict):
    assert judged(kernel_pair(tmp_path, fixed=fixed_samples(time_ratio, memory_ratio, deviation)))[0] == verdict


def test_one_hiccup_does_not_hide_a_gain_and_the_margin_can_be_raised(tmp_path):
    fixed = fixed_samples(0.85, 1.0)
    fixed["paths"]["fused"]["seconds"][0] *= 20
    folders = kernel_pair(tmp_path, fixed=fixed)
    assert judged(folders)[0] == "pass"
    assert judged(folders, KERNEL_GATE | {"min-gain": "30%"})[0] == "fail"


@pytest.mark.parametrize(
    ("arm", "steps", "metric", "value", "verdict", "words"),
    [
        (1, [2], FALLBACKS, 1, "fail", "no fallback: 1 in training"),
        (1, [9], "train/rl_kernel_linear_logp_call_count_delta", 0, "fail", "at least 0 calls"),
        (1, [9], "train/rl_kernel_linear_logp_token_count_delta", 0, "fail", "0 tokens"),
        (1, [1], "train/loss", math.nan, "fail", "train/loss is nan at step 2"),
        (1, [23], "train/logprob_mean", -math.inf, "fail", "-inf at step 24"),
        (1, [7], "perf/logprob_s", math.nan, "fail", "perf/logprob_s is nan"),
        (0, [7], "rollout/reward_mean", math.nan, "inconclusive", "the baseline's rollout/reward_mean is nan"),
        (1, [7], FALLBACKS, None, "inconclusive", f"lacks {FALLBACKS} at step 8"),
        (1, range(24), "perf/peak_vram_bytes", None, "inconclusive", "has no perf/peak_vram_bytes"),
        (1, [7], "step", 6, "inconclusive", "metrics.jsonl:8: step 7 stands where step 8 belongs"),
        (1, [7], "train/loss", "high", "inconclusive", "metrics.jsonl:8: `train/loss` is 'high', not a number"),
        (1, range(24), "rollout/reward_mean", 0.05, "fail", "reward: "),
        (1, range(24), GAP, 0.1, "fail", "log-prob gap to the engine"),
        (0, [2], GAP, 0.2, "inconclusive", "0.2 a token at step 3"),
        (1, range(5), "rollout/reward_mean", -100, "pass", ""),
        (1, range(24), "train/grad_norm", 0, "pass", ""),
    ],
)
def test_what_the_steps_show(tmp_path, arm, steps, metric, value, verdict, words):
    def edit(*rows):
        for step in steps:
            rows[arm][step][metric] = value

    found, reason = judged(kernel_pair(tmp_path, edit=edit))
    assert found == verdict
    assert words in reason


@pytest.mark.parametrize(("staleness", "verdict"), [(0, "fail"), (1, "pass")])
def test_two_arms_that_are_as_far_from_their_engines_fail(tmp_path, staleness, verdict):
    def edit(baseline, candidate):
        for row in baseline + candidate:
            row |= {GAP: row[GAP] + 3, "rollout/staleness": staleness}

    assert judged(kernel_pair(tmp_path, edit=edit))[0] == verdict


@pytest.mark.parametrize("steps", [0, 3, 23])
def test_too_few_steps_never_pass(tmp_path, steps):
    verdict, reason = judged(kernel_pair(tmp_path, steps))
    assert verdict == "inconclusive"
    assert reason.startswith(f"steps: {steps} and {steps}, of 24 needed")


@pytest.mark.parametrize(
    ("place", "value", "verdict"),
    [
        ("paths.fused.logprob_error_mean", 0.05, "fail"),
        ("paths.fused.logprob_error_max", math.nan, "fail"),
        ("paths.fused.hidden_grad_error", 0.1, "fail"),
        ("paths.fused.weight_grad_error", 0.1, "fail"),
        ("paths.native.weight_grad_error", math.inf, "inconclusive"),
        ("model_gradient.fused_to_native", 0.5, "fail"),
        ("model_gradient.norm", 0.0, "inconclusive"),
        ("fused_fallbacks", 1, "fail"),
        ("fused_calls", 0, "fail"),
        ("paths.fused.seconds", [math.nan] * 24, "inconclusive"),
        ("paths.fused.seconds", [0.001], "inconclusive"),
        ("paths.fused.peak_bytes", 0, "inconclusive"),
        ("paths.fused", "gone", "inconclusive"),
        ("version", 2, "inconclusive"),
    ],
)
def test_what_the_fixed_samples_show(tmp_path, place, value, verdict):
    holder = fixed = fixed_samples()
    *parents, last = place.split(".")
    for name in parents:
        holder = holder[name]
    holder[last] = value
    assert judged(kernel_pair(tmp_path, fixed=fixed))[0] == verdict


@pytest.mark.parametrize(
    ("candidate", "verdict", "words"),
    [
        ({"files": {}}, "inconclusive", "fixed-samples: true"),
        ({"status": None}, "inconclusive", "candidate fused has no result after 24 steps"),
        ({"status": "failed"}, "fail", "candidate fused failed: It broke."),
        ({"precision": "fp32"}, "inconclusive", "precision: bf16 against fp32"),
        ({"provenance": PROVENANCE | {"kit": "f" * 64}}, "inconclusive", "code: aaaaaaaaaaaa against ffffffffffff"),
        ({"provenance": PROVENANCE | {"contents": {"model": "1" * 40, "data": "e"}}}, "inconclusive", "data content"),
        ({"environment": ENVIRONMENT | {"packages": {"torch": "2.9"}}}, "inconclusive", "torch: 2.11.0 against 2.9"),
        ({"environment": ENVIRONMENT | {"hardware": {"gpu": "H200"}}}, "inconclusive", "device: H100 against H200"),
        ({"provenance": PROVENANCE | {"git": {"commit": "other"}}, "model": "/moved/tiny"}, "pass", ""),
        ({"environment": ENVIRONMENT | {"packages": {"Torch": "2.11.0"}}}, "pass", ""),
    ],
)
def test_runs_must_be_finished_and_alike_outside_the_arm(tmp_path, candidate, verdict, words):
    found, reason = judged(kernel_pair(tmp_path, **candidate))
    assert found == verdict
    assert words in reason


def test_rounding_that_bf16_may_have_is_too_much_in_fp32(tmp_path):
    fixed = fixed_samples()
    fixed["paths"]["native"] |= {"hidden_grad_error": 0.002, "weight_grad_error": 0.002}
    folders = kernel_pair(tmp_path, fixed=fixed)
    assert judged(folders)[0] == "pass"
    for spec in (folder / "spec.json" for folder in folders):
        spec.write_text(spec.read_text().replace('"bf16"', '"fp32"'))
    assert judged(folders)[1].startswith("whole model's gradient: fused is 0.015 from native, of 0.01 allowed")


def test_the_arms_cannot_be_swapped(tmp_path):
    swapped = {"kind": "kernel", "baseline": {"logp": "fused"}, "candidate": {"logp": "native"}}
    assert judged(kernel_pair(tmp_path), swapped)[0] == "inconclusive"


def test_each_pair_of_a_larger_sweep_must_pass(tmp_path):
    good = kernel_pair(tmp_path, settings={"tp": 1}) + kernel_pair(tmp_path, settings={"tp": 1, "seed": 1})
    slow = kernel_pair(tmp_path, settings={"tp": 2}, fixed=fixed_samples(1.3, 1.0))
    assert judged(good)[0] == "pass"
    verdict, reason = judged(good + slow)
    assert (verdict, reason[:5]) == ("fail", "tp=2:")
    assert judged(good + slow[:1])[0] == "inconclusive"
    shutil.rmtree(slow[1])
    assert judged(good + slow)[0] == "inconclusive"
    assert judged([])[0] == "inconclusive"


def test_metrics_that_were_edited_afterwards_are_not_judged(tmp_path):
    folders = kernel_pair(tmp_path)
    (folders[1] / "metrics.jsonl").write_text((folders[1] / "metrics.jsonl").read_text().replace(": 0.0,", ": 0,"))
    assert "fused/metrics.jsonl: it has changed since the job ended" in judge_gate(KERNEL_GATE, folders).reason


@pytest.mark.parametrize(("hidden_error", "verdict"), [(0.002, "pass"), (0.2, "fail")])
def test_with_a_frozen_head_the_hidden_states_gradient_is_judged_alone(tmp_path, hidden_error, verdict):
    fixed = fixed_samples()
    for path in fixed["paths"].values():
        path["weight_grad_error"] = None
    fixed["paths"]["fused"]["hidden_grad_error"] = hidden_error
    found, reason = judged(kernel_pair(tmp_path, fixed=fixed))
    assert found == verdict and "output layer" not in reason
