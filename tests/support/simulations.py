"""How often the gates' own code calls a win on made-up runs. The tests and benchmarks/gate_power.py share these.

Each function draws all of its trials at once, and returns the share that won. `spread` is the deviation of a whole run:
in points of accuracy, or as a share of its time.
"""

import numpy as np
from tests.support.runs import TIMINGS, noise, requests

from rollcall.checks.gate_needs import MIN_STEPS, WARM_UP
from rollcall.evidence.evaluations import Evaluation
from rollcall.evidence.gates.held_out_gate import held_out_conditions
from rollcall.evidence.gates.kernel_gate import MIN_GAIN, time_change
from rollcall.evidence.gates.learning import learned
from rollcall.evidence.gates.metrics_gate import compared
from rollcall.evidence.gates.paired_gate import PairedOutcomes, paired_conditions
from rollcall.evidence.verdict import BETTER, below
from rollcall.spec.settings import GateRequire


def kernel_wins(trials, gain, deviation, correlation, spread=0.0):
    """Both paths are timed in turns by one process, so they share its speed."""
    rng = np.random.default_rng(0)
    logs = noise(rng, (trials, 2, TIMINGS), deviation, correlation) + rng.normal(0, spread, (trials, 1, 1))
    return np.mean([below(time_change(*both), -MIN_GAIN) == "pass" for both in np.exp(logs) * [[1], [1 - gain]]])


def steps_win(trials, gain, deviation, correlation, spread=0.0, steps=MIN_STEPS, seeds=1):
    """`perf/step_s lower`, with no margin to help."""
    rng, shape = np.random.default_rng(0), (trials, seeds, 2)
    logs = noise(rng, (*shape, steps - WARM_UP), deviation, correlation) + rng.normal(0, spread, (*shape, 1))
    return _passes({"metric": "perf/step_s", "is": "lower"}, np.exp(logs) * [[1], [1 - gain]])


def rewards_win(trials, gain, spread=0.0, seeds=3, samples=512):
    """`rollout/reward_mean higher`, around 50%."""
    rng = np.random.default_rng(0)
    chances = 0.5 + rng.normal(0, spread, (trials, seeds, 2, 1)) + [[0], [gain]]
    rewards = rng.binomial(samples, chances, (trials, seeds, 2, MIN_STEPS - WARM_UP)) / samples
    return _passes({"metric": "rollout/reward_mean", "is": "higher"}, rewards)


def held_out_wins(trials, gain, spread=0.0, seeds=3, arms=1):
    """The paired gate. Without a gain a win of any arm counts, and with one that of the arm that has it."""
    judged = 1 if gain else arms
    return np.mean(
        [
            any(
                [*held_out_conditions(list(zip(baseline, arm, strict=True)), arms)][-1].verdict == "pass"
                for arm in candidates
            )
            for baseline, *candidates in _evaluations(trials, [0, *[gain] * judged], [spread] * (judged + 1), seeds)
        ]
    )


def training_helps(trials, gain, spread=0.0, seeds=3, arms=1):
    """The report's held-out line. All runs start from one model, which is scored alike each time."""
    judged = 1 if gain else arms
    return np.mean(
        [
            any(learned([(start[0], each) for each in arm], arms)[-1].values["finding"] == BETTER for arm in trained)
            for start, *trained in _evaluations(trials, [0, *[gain] * judged], [0, *[spread] * judged], seeds)
        ]
    )


def a_router_wins(trials, gain, correlation=0.5, spread=0.0, accuracy_gain=0.0, arms=2):
    """The routing comparison's shape: 256 prompts, in two repeats. Only the first arm has the gain."""
    rng = np.random.default_rng(0)

    def wins():
        baseline = requests(rng, correlation=correlation, spread=spread)
        others = [
            requests(rng, time_ratio=1 - gain, accuracy_gain=accuracy_gain, correlation=correlation, spread=spread)
            for _ in range(1 if gain or accuracy_gain else arms)
        ]
        outcomes = [PairedOutcomes(list(zip(baseline, other, strict=True)), runs=2) for other in others]
        return any(paired_conditions(each, arms * each.tests, MIN_GAIN)[-1].verdict == "pass" for each in outcomes)

    return np.mean([wins() for _ in range(trials)])


def _passes(requirement, trials):
    return np.mean([compared(GateRequire(requirement), [*map(tuple, seeds)]).verdict == "pass" for seeds in trials])


def _evaluations(trials, gains, spreads, seeds, problems=660):
    """For each trial, arm and seed. A problem keeps its difficulty, and two runs disagree on about a fifth."""
    rng = np.random.default_rng(0)
    for _ in range(trials):  # one at a time, since together they would fill the memory
        skill = rng.beta(1 / 3, 1 / 3, problems)
        shifts = np.array(gains)[:, None, None] + rng.normal(
            0, np.array(spreads)[:, None, None], (len(gains), seeds, 1)
        )
        # A shift acts on the room that a problem has in its direction, which is a half on average.
        chances = skill + 2 * shifts * np.where(shifts > 0, 1 - skill, skill)
        right = (rng.random(chances.shape) < chances).astype(float)
        yield [[Evaluation(np.arange(problems), scores) for scores in arm] for arm in right]
