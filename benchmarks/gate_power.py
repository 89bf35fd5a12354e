"""`python -m benchmarks.gate_power`: how often each gate calls a win, between identical arms and with a true gain."""

import argparse

from tests.support.simulations import an_arm_wins, kernel_wins, share, steps_win


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000, help="for each figure; a twentieth of it for `paired`")
    trials = parser.parse_args().trials
    print("| gate | noise | correlation | identical arms | 10% less time |\n|---|---|---|---|---|")
    for name, wins in {"kernel": kernel_wins, "metrics": steps_win}.items():
        for deviation, correlation in ((0.03, 0.0), (0.03, 0.5), (0.05, 0.0), (0.05, 0.5), (0.05, 0.8)):
            found = [share(trials, wins, gain=gain, deviation=deviation, correlation=correlation) for gain in (0, 0.1)]
            print(f"| `{name}` | {deviation:.0%} | {correlation:g} | {found[0]:.1%} | {found[1]:.1%} |", flush=True)
    for steps in (24, 64):  # with as much noise as a GSM8K run's steps had on an H200
        found = [share(trials, steps_win, gain=gain, deviation=0.12, correlation=0.1, steps=steps) for gain in (0, 0.1)]
        print(f"| `metrics`, {steps} steps | 12% | 0.1 | {found[0]:.1%} | {found[1]:.1%} |", flush=True)
    found = [share(trials // 20, an_arm_wins, **truth) for truth in ({}, {"gain": 0.1}, {"accuracy_gain": 0.1})]
    print(f"| `paired` | 14% | 0.25 | {found[0]:.1%} | {found[1]:.1%} |")
    print(f"\n`paired` finds a gain of 10 points of accuracy {found[2]:.1%} of the time.")


if __name__ == "__main__":
    main()
