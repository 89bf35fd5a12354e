"""Measures how often each gate calls a win, with and without a true gain. Run: python -m benchmarks.gate_power

It exits with 1 if identical arms win more than 5% of the time in any row.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tests.support import simulations

from rollcall.evidence.intervals import ALPHA

SPREADS = (0.0, 0.01, 0.02)
Row = tuple[str, int, Callable[..., float]]  # its name, its trials, and the share of them that win


def on_scores(trials: int) -> Iterator[Row]:
    for seeds, arms in ((3, 1), (5, 1), (3, 3)):
        name = f"`paired`, {seeds} seeds" + f", {arms} candidates" * (arms > 1)
        yield name, trials // 2, partial(simulations.held_out_wins, seeds=seeds, arms=arms)
    for seeds in (3, 5):
        yield f"`metrics`, training reward, {seeds} seeds", trials, partial(simulations.rewards_win, seeds=seeds)
    for arms in (1, 3):
        name = "the held-out line, 3 seeds" + f", {arms} arms" * (arms > 1)
        yield name, trials // 2, partial(simulations.training_helps, arms=arms)


def on_times(trials: int) -> Iterator[Row]:
    def row(name: str, wins: Callable[..., float], deviation: float, correlation: float, **shape: int) -> Row:
        noisy = partial(wins, deviation=deviation, correlation=correlation, **shape)
        return f"{name} | {deviation:.0%} | {correlation:g}", trials, noisy

    for name, wins in {"`kernel`": simulations.kernel_wins, "`metrics`": simulations.steps_win}.items():
        for deviation, correlation in ((0.03, 0.0), (0.03, 0.5), (0.05, 0.0), (0.05, 0.5), (0.05, 0.8)):
            yield row(name, wins, deviation, correlation)
    yield row("`metrics`", simulations.steps_win, 0.12, 0.1)  # as noisy as a GSM8K run's steps on an H200
    for deviation, correlation in ((0.12, 0.1), (0.05, 0.8)):
        yield row("`metrics`, 64 steps", simulations.steps_win, deviation, correlation, steps=64)
    for correlation in (0.8, 0.99):
        yield row("`metrics`, 3 seeds", simulations.steps_win, 0.05, correlation, seeds=3)
    for correlation in (0.5, 0.95):  # of half of the noise
        wins = partial(simulations.a_router_wins, correlation=correlation)
        yield f"`paired`, replays | 14% | {correlation:g}", trials // 20, wins


def table(headings: Sequence[str], rows: Iterator[Row], gains: Sequence[float]) -> float:
    """Prints a table of win rates, and returns the highest one between identical arms."""
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    highest = 0.0
    for name, trials, wins in rows:
        shares = [
            [wins(trials // 4 if gain else trials, gain=gain, spread=spread) for spread in SPREADS]
            for gain in (0, *gains)
        ]
        highest = max(highest, *shares[0])
        cells = (" / ".join(f"{100 * share:.1f}" for share in its) for its in shares)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()
    return highest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    summary = "of identical arms; half for held-out scores, a twentieth for replays, and a quarter of each with a gain"
    parser.add_argument("--trials", type=int, default=4000, help=summary)
    trials = parser.parse_args().trials
    print("Wins in percent, with runs that vary by 0 / 1 / 2 points of accuracy, or percent of time.\n")
    highest = max(
        table(["gate", "identical arms", "5 points more", "10 points more"], on_scores(trials), (0.05, 0.1)),
        table(["gate", "noise", "correlation", "identical arms", "10% less time"], on_times(trials), (0.1,)),
    )
    print(f"Identical arms win at most {highest:.1%} of the time.")
    sys.exit(int(highest > ALPHA))


if __name__ == "__main__":
    main()
