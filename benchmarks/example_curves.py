"""Trains the three example projects side by side on one GPU, and draws their learning curves.

    python -m benchmarks.example_curves curves
    python -m benchmarks.example_curves curves --runner cpu --set steps=2

Each project is copied into the folder, as `rollcall init --example` does, and the picture is curves.svg there. The jobs
outlive this command, and running it again repeats no finished one. It exits with 1 unless each held-out score rose.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import rollcall
from rollcall.api.comparing import parse_value
from rollcall.api.results import Result
from rollcall.api.starter import EXAMPLES, write_project
from rollcall.evidence.evaluations import evaluation_files, of_set, read_sets
from rollcall.evidence.run import STEP_S, Run


class Curves(NamedTuple):
    model: str
    training: list[float]  # the mean reward of each step
    held_out: dict[int, float]  # by the steps done
    seconds: float  # of the steps, without the start, evaluations and checkpoints


def train(folder: Path, runner: str, overrides: dict[str, Any], in_turn: bool) -> dict[str, Result]:
    scratch, sweeps = Path(tempfile.gettempdir()), {}
    for lane, name in enumerate(EXAMPLES):
        if not in_turn:  # The local queue keeps its locks on the GPUs in TMPDIR, so each lane is a queue of its own.
            (own := scratch / f"rollcall-lane-{os.getuid()}-{lane}").mkdir(exist_ok=True)
            os.environ["TMPDIR"] = str(own)
        write_project(folder / name, name)
        project = rollcall.load(folder / name)
        sweep = project.submit(f"smollm2-bf16-{runner}-vllm-{name}", overrides=overrides, yes=True, rerun_failed=True)
        sweeps[name] = project, sweep.jobs
    results = {name: project.wait(*jobs) for name, (project, jobs) in sweeps.items()}
    for name, (result, *others) in results.items():
        if others:
            sys.exit("Give each --set one value: a list makes several jobs of an example.")
        if result.state != "succeeded":
            sys.exit(f"The {name} example is {result.state}: see `rollcall -C {folder / name} logs {result.id}`.")
    return {name: result for name, (result,) in results.items()}


def curves_of(result: Result) -> Curves:
    run, rows = Run(result.folder), result.metrics()
    files = evaluation_files(run)
    held_out = {step: float(np.nanmean(of_set(read_sets(run, path), "").scores)) for step, path in files.items()}
    rewards = [row["rollout/reward_mean"] for row in rows]
    return Curves(Path(run.spec.model).name, rewards, held_out, sum(row[STEP_S] for row in rows))


def draw(curves: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (name, its) in zip(figure.subplots(1, len(curves), sharey=True), curves.items(), strict=True):
        axes.plot(range(1, len(its.training) + 1), its.training, color="0.65", label="training")
        axes.plot(list(its.held_out), list(its.held_out.values()), marker="o", label="held out")
        axes.set(title=f"{name}: {its.model}", xlabel="step", ylim=(-0.03, 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.axes[0].set_ylabel("mean reward")
    figure.axes[0].legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runner", choices=("gpu", "cpu"), default="gpu", help="which entry of each example")
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="for all three")
    parser.add_argument("--in-turn", action="store_true", help="one job at a time, so that each time is its own")
    args = parser.parse_args()
    overrides = {name: parse_value(value) for name, _, value in (text.partition("=") for text in args.set)}
    try:
        results = train(args.folder.absolute(), args.runner, overrides, args.in_turn)
        curves = {name: curves_of(result) for name, result in results.items()}
    except rollcall.UserError as error:
        sys.exit(str(error))
    draw(curves, args.folder / "curves.svg")
    (args.folder / "curves.json").write_text(json.dumps({name: its._asdict() for name, its in curves.items()}))
    scores = {name: list(its.held_out.values()) for name, its in curves.items()}
    print("| example | model | steps | their seconds | held-out reward, before | after |\n" + "|---" * 6 + "|")
    for name, its in curves.items():
        first, last = scores[name][0], scores[name][-1]
        print(f"| {name} | {its.model} | {len(its.training)} | {its.seconds:.0f} | {first:.2f} | {last:.2f} |")
    sys.exit(int(any(each[-1] <= each[0] for each in scores.values())))


if __name__ == "__main__":
    main()
