"""`rollcall compare` with gates on metrics and with paired outcomes, and gates in the config."""

import dataclasses
import json

import numpy as np
import pytest
from tests.support.runs import PROVENANCE, kernel_pair, requests, step_rows, write_run

from rollcall.evidence.gates.judge import judge_gate

ARMS = {"baseline": {"logp": "native"}, "candidate": {"logp": "fused"}}


@pytest.fixture
def compare(project):
    def run(*arguments):
        outcome = project.run("compare", "--json", *map(str, arguments))
        report = json.loads(outcome.out)
        assert outcome.status == (report["verdict"] != "pass")
        return report

    return run


def condition(report, name, comparison=0):
    return next(each for each in report["comparisons"][comparison]["conditions"] if each["name"] == name)


def replay(root, router, seed, edit=lambda records: records, **truth):
    records = edit(requests(np.random.default_rng(seed), **truth))
    return write_run(root / router, {"router": router}, files={"requests.jsonl": records}, scenario="replay")


def test_a_kernel_pair_is_recognised_and_printed_with_its_rules(project, tmp_path):
    outcome = project.run("compare", *map(str, kernel_pair(tmp_path)))
    assert outcome.status == 0
    assert outcome.out.startswith("kernel gate: logp=fused against logp=native")
    assert "(at least 24 steps a run, the first 5 dropped)" in outcome.out
    assert outcome.out.splitlines()[-1].startswith("PASS: log-prob time or peak VRAM: both are clearly lower ")


@pytest.mark.parametrize(
    ("requirement", "verdict"),
    [
        ("perf/logprob_s lower 30%", "pass"),
        ("perf/logprob_s lower 60%", "fail"),
        ("perf/logprob_s lower 44%", "inconclusive"),
        ("perf/logprob_s lower 0.03", "pass"),
        ("perf/logprob_s higher", "fail"),
        ("perf/logprob_s not-higher", "pass"),
        ("perf/logprob_s not-lower 5%", "fail"),
        ("perf/step_s not-lower 10%", "pass"),
        ("perf/step_s lower", "inconclusive"),
        ("train/logprob_mean not-lower 20%", "inconclusive"),
        ("train/updates lower", "fail"),
        ("train/updates not-lower", "pass"),
        ("train/rl_kernel_fallback_count lower 5%", "inconclusive"),
        ("train/rl_kernel_fallback_count at-most 0", "pass"),
        ("perf/logprob_s at-most 0.05", "fail"),
        ("train/logprob_mean at-least -1", "pass"),
        ("eval/reward_mean at-least 0", "inconclusive"),
    ],
)
def test_a_requirement_on_any_metric(compare, tmp_path, requirement, verdict):
    assert compare(*kernel_pair(tmp_path), "--require", requirement)["verdict"] == verdict


def test_a_misspelt_metric_is_named_with_the_likely_one(compare, tmp_path):
    assert "did you mean perf/step_s?" in compare(*kernel_pair(tmp_path), "--require", "perf/steps_s lower")["reason"]


def test_three_seeds_are_judged_by_how_their_runs_differ(tmp_path):
    """Each run is steady, but the runs disagree: over steps, every pair would look certain."""
    folders = []
    for seed, gain in enumerate((0.01, 0.02, 0.4)):
        for logp, reward in {"native": 0.5, "fused": 0.5 + gain}.items():
            rows = [{"step": step, "rollout/reward_mean": reward} for step in range(24)]
            folders.append(write_run(tmp_path / f"{logp}{seed}", {"logp": logp, "seed": seed}, rows))
    gate = {"kind": "metrics", **ARMS, "require": [{"metric": "rollout/reward_mean", "is": "higher"}]}
    assert judge_gate(gate, folders[:2]).verdict == "inconclusive"
    assert judge_gate(gate, folders).verdict == "inconclusive"


def test_runs_that_differ_outside_the_arm_are_refused_until_the_arm_is_widened(compare, tmp_path):
    one = write_run(tmp_path / "one", {"lr": 1e-6, "tp": 1}, step_rows(24, fused=False))
    other = write_run(tmp_path / "other", {"lr": 3e-6, "tp": 2}, step_rows(24))
    faster = (one, other, "--require", "perf/logprob_s lower")
    assert "lr: 1e-06 against 3e-06; tp: 1 against 2" in compare(*faster)["reason"]
    assert compare(*faster, "--arm", "lr")["reason"].endswith("outside the arm, in tp: 1 against 2")
    assert compare(*faster, "--arm", "lr", "--arm", "tp")["verdict"] == "pass"


def test_a_data_file_counts_by_its_content_and_not_by_its_snapshot(compare, tmp_path):
    runs = [
        write_run(tmp_path / name, {"lr": lr, "data": {"path": f"/snapshots/{name}/a.csv"}}, step_rows(24, lr > 1))
        for lr, name in enumerate("ab", 1)
    ]
    assert compare(*runs, "--require", "perf/logprob_s lower")["verdict"] == "pass"


def test_routing_arms_share_the_risk_and_may_show_no_difference(compare, tmp_path):
    arms = replay(tmp_path, "direct", 0), replay(tmp_path, "cache", 1), replay(tmp_path, "hash", 2, time_ratio=0.7)
    report = compare(*arms)
    assert [each["verdict"] for each in report["comparisons"]] == ["inconclusive", "pass"]
    assert report["reason"] == "router=cache: result: no significant difference"
    accuracy = condition(report, "accuracy")["values"]
    assert accuracy["p_corrected"] == min(1, 10 * accuracy["p"])
    change = condition(report, "latency p99", 1)["values"]["change"]
    assert change["low"] < -0.3 < change["high"]
    assert condition(report, "outcomes")["values"]["pairs"] == 512


def without(records, count, **fields):
    return [dataclasses.replace(each, **fields) for each in records[:count] if fields] + records[count:]


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({"accuracy_gain": -0.2}, "fail", "significantly worse in accuracy; significantly better in latency mean"),
        ({"edit": lambda records: records[::-1]}, "pass", "significantly better"),
        ({"edit": lambda records: without(records, 40)}, "inconclusive", "unpaired: 40 of the baseline, 0 of"),
        ({"edit": lambda records: without(records, 12, error="timeout")}, "fail", "worse in failed requests"),
        ({"edit": lambda records: without(records, 40, latency_s=None)}, "inconclusive", "40 with a time or score"),
        ({"edit": lambda records: without(records, 1, input_sha256="x")}, "inconclusive", "different inputs for 'p0'"),
    ],
)
def test_a_faster_arm_wins_only_if_it_loses_nothing(compare, tmp_path, changes, verdict, words):
    report = compare(replay(tmp_path, "direct", 0), replay(tmp_path, "hash", 1, time_ratio=0.7, **changes))
    assert report["verdict"] == verdict
    assert words in report["reason"]


def test_evaluations_pair_by_problem_and_repeats_of_one_answer_are_no_new_evidence(compare, tmp_path):
    def evaluated(lr, right, repeats):
        samples = [
            {
                "prompt_index": index,
                "messages": [{"content": f"q{index}"}],
                "answer": "a",
                "reward": float(index < right),
            }
            for index in range(40)
            for _ in range(repeats)
        ]
        files = {"samples/eval-000000.jsonl": samples[:1], "samples/eval-000024.jsonl": samples}
        return write_run(tmp_path / f"{lr}-{right}", {"lr": lr}, step_rows(24), files)

    assert condition(compare(evaluated(1, 20, 1), evaluated(2, 28, 1)), "accuracy")["values"]["p"] == pytest.approx(
        2**-7
    )
    report = compare(evaluated(1, 10, 8), evaluated(2, 13, 8))
    assert (report["verdict"], condition(report, "accuracy")["values"]["p"]) == ("inconclusive", pytest.approx(0.25))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"latency_s": float("nan")}, "requests.jsonl:1: a score must be finite"),
        ({"latency_s": "fast"}, "requests.jsonl:1: Expected `float | null`, got `str` - at `$.latency_s`"),
        ({"prompt": "p1"}, "requests.jsonl:2: 'p1' comes twice in repeat 0"),
        ({"version": 2}, "requests.jsonl:1: its format is newer"),
    ],
)
def test_a_faulty_request_record_is_named_with_its_line(project, tmp_path, fields, words):
    faulty = replay(tmp_path, "hash", 1, edit=lambda records: without(records, 1, **fields), prompts=3)
    outcome = project.run("compare", str(replay(tmp_path, "direct", 0, prompts=3)), str(faulty))
    assert outcome.status == 1
    assert words in outcome.out


def test_the_jobs_own_gate_is_the_default(compare, tmp_path):
    gate = {"kind": "metrics", **ARMS, "require": [{"metric": "perf/step_s", "is": "at-most", "limit": 1}]}
    folders = kernel_pair(tmp_path, provenance=PROVENANCE | {"gate": gate})
    assert compare(*folders)["reason"].startswith("perf/step_s at most 1: highest 5.")
    assert compare(*folders, "--gate", "kernel")["verdict"] == "pass"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["{0}", "{0}"], 1, "is given twice"),
        (["{0}", "{0}/.."], 1, "has no spec.json"),
        (["{0}", "no/such"], 1, "no/such is no folder"),
        (["{0}", "logp=fused"], 1, "Nothing has been submitted"),
        (["{0}", "{1}", "--gate", "metrics"], 1, "needs a requirement"),
        (["{0}", "{1}", "--require", "perf/step_s"], 2, "write a metric, one of lower"),
        (["{0}", "{1}", "--require", "perf/step_s at-most"], 2, "followed by a number"),
        (["{0}", "{1}", "--require", "perf/step_s lower NaN"], 2, "a share such as 5%"),
        (["{0}", "{1}", "--min-gain", "5"], 2, "is no share"),
    ],
)
def test_a_wrong_command_line(project, tmp_path, arguments, status, words):
    folders = kernel_pair(tmp_path)
    outcome = project.run("compare", *(word.format(*folders) for word in arguments))
    assert outcome.status == status
    assert words in outcome.err


@pytest.mark.parametrize(
    ("gate", "words"),
    [
        (
            "kind: metrics, require: [{metric: perf/step_s, is: lower, by: 5%}, {metric: b, is: at-most, limit: 70e9}]",
            None,
        ),
        ("kind: kernel, min-gain: 5%", None),
        ("kind: metrics", "require"),
        ("kind: kernel, require: [{metric: a, is: lower}]", "only a gate of `kind: metrics` takes `require`"),
        ("kind: kernel, min-steps: 3", "takes `min-steps`, `warm-up` and `last`"),
        ("kind: kernel, min-gain: 5", "min-gain"),
        ("kind: metrics, require: [{metric: a, is: at-most}]", "limit"),
        ("kind: metrics, require: [{metric: a, is: lower, limit: 1}]", "and the others `by`"),
        ("kind: metrics, require: [{metric: a, is: lower, by: lots}]", "`by` is no margin"),
    ],
)
def test_a_gate_in_the_config_is_checked(project, gate, words):
    arms = "baseline: {logp: native}, candidate: {logp: fused}"
    project.edit("tp: 2 }", f"tp: 2, logp: [native, fused] }}\n      gate: {{{gate}, {arms}}}")
    findings = [(each["line"], each["message"]) for each in project.check()]
    assert [(line, words in message) for line, message in findings] == ([(16, True)] if words else []), findings


def test_only_a_kernel_gate_asks_for_fixed_samples(project):
    arms = "baseline: {logp: native}, candidate: {logp: fused}"
    project.edit("tp: 2 }", f"tp: 2, logp: [native, fused] }}\n      gate: {{kind: kernel, {arms}}}")
    assert [job["settings"]["fixed-samples"] for job in project.plan()] == [True, True]
    project.edit("kind: kernel", "kind: paired")
    assert not any("fixed-samples" in job["settings"] for job in project.plan())
