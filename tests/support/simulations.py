"""How often the gates' own code calls a win on made-up runs. The tests and benchmarks/gate_power.py share these."""

import numpy as np
from tests.support.runs import TIMINGS, noise, requests

from rollcall.evidence.kernel_gate import MIN_GAIN, time_change
from rollcall.evidence.metrics_gate import compared
from rollcall.evidence.paired_gate import PairedOutcomes, paired_conditions
from rollcall.evidence.steps import MIN_STEPS, WARM_UP
from rollcall.evidence.verdict import below


def share(trials, wins, **conditions):
    rng = np.random.default_rng(0)
    return np.mean([wins(rng, **conditions) for _ in range(trials)])


def kernel_wins(rng, gain, deviation, correlation):
    native, fused = (scale * np.exp(noise(rng, TIMINGS, deviation, correlation)) for scale in (1, 1 - gain))
    return below(time_change(native, fused), -MIN_GAIN) == "pass"


def steps_win(rng, gain, deviation, correlation, steps=MIN_STEPS):
    """`perf/step_s lower`, with no margin to help."""
    series = tuple(scale * np.exp(noise(rng, steps - WARM_UP, deviation, correlation)) for scale in (1, 1 - gain))
    return compared({"metric": "perf/step_s", "is": "lower"}, [series]).verdict == "pass"


def an_arm_wins(rng, gain=0.0, accuracy_gain=0.0, arms=2):
    """The routing comparison's shape: 256 prompts, twice. Only the first arm has the gain."""
    baseline = requests(rng)
    others = [
        requests(rng, time_ratio=1 - gain, accuracy_gain=accuracy_gain),
        *(requests(rng) for _ in range(arms - 1)),
    ]
    outcomes = [PairedOutcomes(list(zip(baseline, other, strict=True))) for other in others]
    tests = sum(each.tests for each in outcomes)
    judged = outcomes[:1] if gain or accuracy_gain else outcomes
    return any(paired_conditions(each, tests, MIN_GAIN)[-1].verdict == "pass" for each in judged)
