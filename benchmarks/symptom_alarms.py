"""Counts false alarms on simulated healthy runs, and how soon a sick one is noticed.

.venv/bin/python -m benchmarks.symptom_alarms
"""

import argparse
from collections import Counter

import numpy as np
from tests.support.sick_runs import HEALTHY, ONSET, SICK, noticed, simulated

from rollcall.fit.symptoms import Watch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    print(f"| healthy run of {args.steps} steps | runs with an alarm |\n|---|---|")
    for title, options in HEALTHY.items():
        watches = (Watch(*simulated(rng, args.steps, **options)) for _ in range(args.runs))
        found = [names for watch in watches if (names := {each.symptom for each in watch.episodes})]
        which = ", ".join(f"{name} {count}" for name, count in Counter(n for its in found for n in its).most_common())
        print(f"| {title} | {len(found) / args.runs:.1%}{f' ({which})' if which else ''} |", flush=True)
    print("\n| sick run | symptom | noticed in 60 steps | sick steps until then | first step is off by |")
    print("|---|---|---|---|---|")
    for title, (symptom, options) in SICK.items():
        onset = options.get("onset", ONSET)
        runs = (noticed(*simulated(rng, onset + 59, **options), symptom) for _ in range(args.runs))
        at, first = np.array([each for each in runs if each]).T
        waits, errors = (
            np.percentile(each, (50, 90), method="higher") for each in (at - onset + 1, abs(first - onset))
        )
        figures = "{:.1%} | {}, {} | {}, {}".format(len(at) / args.runs, *waits, *errors)
        print(f"| {title} | `{symptom}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
