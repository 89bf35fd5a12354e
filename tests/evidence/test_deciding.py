"""Which figures a verdict names as those that decided it."""

import numpy as np
import pytest
from tests.support.runs import KERNEL_GATE, fixed_samples, kernel_pair, requests, write_run

from rollcall.evidence.gates.judge import judge_gate


@pytest.mark.parametrize(
    ("time", "memory", "verdict", "words"),
    [
        (0.6, 0.7, "pass", "both are"),
        (0.6, 1.1, "pass", "only the time is"),
        (1.2, 0.7, "pass", "only VRAM is"),
        (1.2, 1.1, "fail", "neither is"),
    ],
)
def test_the_kernel_gate_says_whether_time_or_memory_decided(tmp_path, time, memory, verdict, words):
    report = judge_gate(KERNEL_GATE, kernel_pair(tmp_path, fixed=fixed_samples(time, memory)))
    (ground,) = report.to_json()["decided_by"]
    assert report.verdict == verdict and f"{words} clearly lower on the fixed samples: time " in ground


def test_a_pass_rests_on_every_requirement_and_a_fail_on_those_that_failed(tmp_path):
    def grounds(limit):
        require = [
            {"metric": "perf/logprob_s", "is": "lower"},
            {"metric": "train/loss", "is": "at-most", "limit": limit},
        ]
        return [
            each.split()[0] for each in judge_gate(KERNEL_GATE | {"kind": "metrics", "require": require}, pair).grounds
        ]

    pair = kernel_pair(tmp_path)
    assert (grounds(1), grounds(-1)) == (["perf/logprob_s", "train/loss"], ["train/loss"])


def test_a_paired_gate_gives_the_figures_of_the_measure_that_moved(tmp_path):
    def replay(router, **change):
        files = {"requests.jsonl": requests(np.random.default_rng(0), prompts=64, **change)}
        return write_run(tmp_path / router, {"router": router}, files=files, scenario="replay")

    gate = {"kind": "paired", "baseline": {"router": "a"}, "candidate": {"router": "b"}}
    report = judge_gate(gate, [replay("a"), replay("b", accuracy_gain=-0.3, time_ratio=0.5)])
    (ground,) = report.grounds
    assert report.verdict == "fail" and ground.startswith("accuracy: ") and "→" in ground and "worse" in ground
