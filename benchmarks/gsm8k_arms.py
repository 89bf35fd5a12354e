"""Trains SmolLM2-360M on GSM8K in two arms of three seeds, and asks a gate whether the candidate learns as well.

    python -m benchmarks.gsm8k_arms gsm8k --candidate max-staleness=4 importance-cap=2 steps=120
    python -m benchmarks.gsm8k_arms gsm8k --candidate lr=4e-5 --lanes 3

The folder has train.jsonl and test.jsonl. The jobs outlive this command, and running it again repeats no finished one.
It exits with 0 if the gate passes and, unless the jobs shared the GPU, the candidate reaches the score sooner.
"""

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import rollcall
from rollcall.api.comparing import parse_value
from rollcall.cli.gate_text import gate_text
from rollcall.evidence.gates.comparison import compare
from rollcall.evidence.run import EVAL, STEP_S, Run

ENTRY = "smollm2-bf16-gpu-vllm-learning"
Settings = dict[str, Any]


class Point(NamedTuple):
    """Holds an arm's means over its seeds, at one evaluation."""

    steps: int
    seconds: float  # of the steps so far, without the start and the evaluations
    score: float


def curve(runs: Sequence[Run]) -> list[Point]:
    rows = [run.folder.read_metrics() for run in runs]
    clock = itertools.accumulate(fmean(row[STEP_S] for row in step) for step in zip(*rows, strict=True))
    return [
        Point(done, seconds, fmean(row[EVAL] for row in step))
        for done, (seconds, *step) in enumerate(zip(clock, *rows, strict=True), 1)
        if all(EVAL in row for row in step)
    ]


def judge(
    baseline: Sequence[Run], candidate: Sequence[Run], arm: Sequence[str], margin: float, is_timed: bool
) -> tuple[list[str], bool]:
    """Judges several evaluations at each run's end, since one alone is noisy. More steps must take less time."""
    steps = min(run.steps_done for run in (*baseline, *candidate))
    require: list[Settings] = [{"metric": EVAL, "is": "not-lower", "by": margin}]
    require += [{"metric": STEP_S, "is": "lower"}] * is_timed
    gate = {"kind": "metrics", "require": require, "min-steps": steps, "warm-up": steps // 2}
    report = compare([baseline, candidate], gate | {"last": steps - steps // 2}, arm)
    curves = {"baseline": curve(baseline), "candidate": curve(candidate)}
    lines, is_longer = [gate_text(report, with_rules=True)], candidate[0].steps_done > steps
    if is_longer:
        lines += ["", "Step for step, which does not count:", gate_text(compare([baseline, candidate], gate, arm))]
    lines += ["", "| arm | steps | seconds | held-out score |", "|---" * 4 + "|"]
    lines += [f"| {name} | {p.steps} | {p.seconds:.1f} | {p.score:.4f} |" for name, its in curves.items() for p in its]
    if not is_timed:
        lines += ["", "The jobs shared the GPU, so their times are not judged."]
        return lines, report.verdict == "pass" and not is_longer
    target = curves["baseline"][-1].score
    first = {name: next((p for p in its if p.score >= target - 1e-9), None) for name, its in curves.items()}
    lines.append(f"\nThe baseline ends at {target:.4f}.")
    for name, point in first.items():
        when = f"first reaches it after {point.steps} steps and {point.seconds:.1f} s" if point else "never reaches it"
        lines.append(f"The {name} {when}.")
    totals = [[run.column(STEP_S).sum() for run in pair] for pair in zip(baseline, candidate, strict=True)]
    lines.append(f"All steps take, by seed: {'; '.join(f'{old:.1f} → {new:.1f} s' for old, new in totals)}.")
    ours, theirs = first["candidate"], first["baseline"]
    is_sooner = bool(ours and theirs and ours.seconds < theirs.seconds) and all(new < old for old, new in totals)
    return lines, report.verdict == "pass" and is_sooner


def train(arms: Sequence[Settings], seeds: int, lanes: int) -> list[list[Run]]:
    project, scratch = rollcall.load(Path(__file__).parents[1]), Path(tempfile.gettempdir())
    jobs: list[list[str]] = [[] for _ in arms]
    for number, (seed, side) in enumerate(itertools.product(range(seeds), range(len(arms)))):
        if lanes > 1:  # The local queue keeps its locks on the GPUs in TMPDIR, so each lane is a queue of its own.
            (lane := scratch / f"rollcall-lane-{os.getuid()}-{number % lanes}").mkdir(exist_ok=True)
            os.environ["TMPDIR"] = str(lane)
        sweep = project.submit(ENTRY, overrides=arms[side] | {"seed": seed}, yes=True, rerun_failed=True, offline=True)
        jobs[side] += sweep.jobs
    print("The jobs are queued. To follow them: rollcall status", *itertools.chain(*jobs), file=sys.stderr)
    results = [project.wait(*its) for its in jobs]
    for result in itertools.chain(*results):
        if result.state != "succeeded":
            sys.exit(f"Job {result.id} is {result.state}: see `rollcall logs {result.id}`.")
    return [[Run(result.folder) for result in its] for its in results]


def _setting(text: str) -> tuple[str, Any]:
    name, is_set, value = text.partition("=")
    if not (name and is_set) or name == "seed" or (value.startswith("[") and not name.endswith("args")):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE with one value, and leave the seed to --seeds: {text}")
    return name, parse_value(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    settings: dict[str, Any] = {"nargs": "+", "action": "extend", "type": _setting, "metavar": "NAME=VALUE"}
    parser.add_argument("--candidate", required=True, **settings)
    parser.add_argument("--baseline", default=[], help=f"by default, the settings of {ENTRY}", **settings)
    parser.add_argument("--set", default=[], help="for both arms", **settings)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--margin", type=float, default=0.02, help="by how much the held-out score may be lower")
    parser.add_argument("--lanes", type=int, default=1, help="jobs at once on the GPU; above 1, times are not judged")
    args = parser.parse_args()
    files = {"data.path": args.data / "train.jsonl", "eval.data.path": args.data / "test.jsonl"}
    # Each best evaluation would be saved, and slow the next step of whichever arm improves more often.
    shared = {"eval.interval": 10, "save-interval": 0} | dict(args.set)
    both = {name: str(path.resolve()) for name, path in files.items()} | shared
    baseline, candidate = dict(args.baseline), dict(args.candidate)
    try:
        runs = train([both | baseline, both | candidate], args.seeds, args.lanes)
        lines, has_passed = judge(runs[0], runs[1], list(baseline | candidate), args.margin, args.lanes == 1)
    except rollcall.UserError as error:
        sys.exit(str(error))
    print("\n".join(lines))
    sys.exit(int(not has_passed))


if __name__ == "__main__":
    main()
