"""Simulates sweeps with `halving`, ranked by the code that ranks real ones. Run: python -m benchmarks.halving

Each has 16 arms of one seed and 160 steps. Their final gains are spread evenly over 0 to 15 points, and approached with
time constants of 15 to 30 steps. An evaluation has a noise of 1 point. It exits with 1 unless the first row ends on
one of the best two arms at least 90% of the time, for at most 35% of the GPU-hours.
"""

import argparse
import math
import random
import sys
from typing import NamedTuple

from rollcall.spec.settings import HalvingSettings
from rollcall.sweep.survivors import ranks_of, rungs_of, score_of, survivors

ARMS, STEPS, BEST_GAIN, NOISE = 16, 160, 15, 1
RESTART_STEPS = 3  # what a job's start, a save and an evaluation are taken to cost
RULES = ({"at": [20, 40, 80]}, {"at": [20, 40]}, {"at": [10, 20, 40]}, {"at": [20, 60], "keep": 0.25}, {"at": []})


class Outcome(NamedTuple):
    ends_on_best_two: float
    share_of_steps: float
    share_with_restarts: float


def simulate(rule: HalvingSettings, trials: int, seed: int = 0) -> Outcome:
    generator = random.Random(seed)
    winners, steps, starts = zip(*(_sweep(rule, generator) for _ in range(trials)), strict=True)
    return Outcome(
        sum(arm >= ARMS - 2 for arm in winners) / trials,
        max(steps) / (ARMS * STEPS),
        (max(steps) + RESTART_STEPS * max(starts)) / (ARMS * (STEPS + RESTART_STEPS)),
    )


def _sweep(rule: HalvingSettings, generator: random.Random) -> tuple[int, int, int]:
    """Returns the winner, the steps that were made and how often a job started. Higher arms gain more."""
    paces = [generator.uniform(15, 30) for _ in range(ARMS)]

    def score(arm: int, step: int) -> float:
        gain = BEST_GAIN * arm / (ARMS - 1) * (1 - math.exp(-step / paces[arm]))
        return score_of(rule, [{rule.metric: gain + generator.gauss(0, NOISE)}])

    arms, done, steps, starts = set(range(ARMS)), 0, 0, 0
    for step in (*rungs_of(rule), STEPS):
        scores = {arm: score(arm, step) for arm in sorted(arms)}
        steps, starts, done = steps + len(arms) * (step - done), starts + len(arms), step
        arms = survivors(rule, scores, len(arms))
    ranks = ranks_of(rule, scores)
    return min(ranks, key=ranks.get), steps, starts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    trials = parser.parse_args().trials
    print(f"| `at` | `keep` | ends on one of the best two | steps | with {RESTART_STEPS} steps for each start |")
    print("|---" * 5 + "|")
    outcomes = {}
    for number, rule in enumerate(map(HalvingSettings, RULES)):
        outcomes[number] = simulate(rule, trials)
        name = f"{rule.at} | {rule.keep}" if rule.at else "no halving | "
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in outcomes[number])} |", flush=True)
    sys.exit(int(outcomes[0].ends_on_best_two < 0.9 or outcomes[0].share_with_restarts > 0.35))


if __name__ == "__main__":
    main()
