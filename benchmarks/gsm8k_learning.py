"""Separates a GSM8K run's gain in answer format from its gain in solving the problems.

    python -m benchmarks.gsm8k_learning RUN_FOLDER

The `math` reward reads a completion's final answer. It also rises when a model merely learns to finish in time, or to
put a result that it already had last. Each row pairs the first and the last evaluation by problem.
To compare two arms of settings, see `benchmarks.gsm8k_arms`.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rollcall.evidence.evaluations import evaluation_files
from rollcall.evidence.intervals import independent_mean
from rollcall.evidence.objects import read_rows
from rollcall.evidence.paired import sign_flip_p
from rollcall.evidence.run import Run

Sample = dict[str, Any]
Pairs = list[tuple[Sample, Sample]]


def numbers_in(text: str) -> set[float]:
    return {float(number) for number in re.findall(r"\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3}\b)", "", text))}


def is_right(sample: Sample) -> bool:
    return sample["reward"] == 1


def is_finished(sample: Sample) -> bool:
    return not sample["truncated"]


def is_marked(sample: Sample) -> bool:
    """Says whether a sample marks its answer, which shows the style of a model tuned on worked problems."""
    return bool(re.search(r"####\s*-?\$?\d|The answer is|\\boxed", sample["completion"]))


def has_the_number(sample: Sample) -> bool:
    """Says whether the right number is anywhere in the completion. Chance counts too, more so in a long one."""
    return is_right(sample) or numbers_in(sample["answer"].rpartition("####")[2]) <= numbers_in(sample["completion"])


def row(name: str, pairs: Pairs, measure: Callable[[Sample], float]) -> str:
    if len(pairs) < 2:
        return f"| {name} | {len(pairs)} | | | | |"
    before, after = np.array([[measure(sample) for sample in pair] for pair in pairs], dtype=float).T
    change = "{:+.3f} [{:+.3f}, {:+.3f}]".format(*independent_mean(after - before))
    means, p = f"{before.mean():.3f} | {after.mean():.3f}", sign_flip_p(after - before)
    return f"| {name} | {len(pairs)} | {means} | {change} | {p:.2g} |"


def table(every: Pairs) -> list[str]:
    pairs = [pair for pair in every if not any(sample.get("failure") for sample in pair)]
    left_out = len(every) - len(pairs)
    finished = [pair for pair in pairs if all(map(is_finished, pair))]
    marked = [pair for pair in pairs if all(map(is_marked, pair))]
    gained = [before for before, after in pairs if is_right(after) and not is_right(before)]
    lost = [after for before, after in pairs if is_right(before) and not is_right(after)]
    return [
        "| | problems | before | after | change, with its 95% interval | p |",
        "|---|---|---|---|---|---|",
        row("right", pairs, is_right),
        row("form: finished in time", pairs, is_finished),
        row("form: marks its answer", pairs, is_marked),
        row("form: tokens", pairs, lambda sample: len(sample["completion_ids"])),
        row("form: has the right number, but not as its answer", pairs, lambda s: has_the_number(s) > is_right(s)),
        row("working: has the right number anywhere", pairs, has_the_number),
        row("working: right, where both finished", finished, is_right),
        row("working: right, where both marked it", marked, is_right),
        "",
        f"{len(gained)} became right, of which {sum(map(has_the_number, gained))} already had the number. "
        f"{len(lost)} became wrong, of which {sum(map(has_the_number, lost))} still have it.",
        *[f"Left out, since a sample failed and has no score: {left_out}."] * bool(left_out),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    files = list(evaluation_files(Run(parser.parse_args().run)).values())
    if len(files) < 2:
        parser.error("the run has fewer than two evaluations")
    before, after = ([sample for _, sample in read_rows(file)] for file in (files[0], files[-1]))
    print(f"{files[0].name} against {files[-1].name}\n")
    print("\n".join(table(list(zip(before, after, strict=True)))))


if __name__ == "__main__":
    main()
