"""Times `rollcall plan` and `rollcall check` beside InferenceX's generator, as whole processes.

    python benchmarks/config_speed.py CHECKOUT [--rounds N]

CHECKOUT is a clone of github.com/SemiAnalysisAI/InferenceX. Its generator needs pydantic and PyYAML in this Python.
The commands take turns, so that a busy machine slows them alike.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

REPO = Path(__file__).resolve().parent.parent
MASTER, RUNNERS, CHANGELOG = "configs/nvidia-master.yaml", "configs/runners.yaml", "perf-changelog.yaml"


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float  # never below this program's own, which a child starts with


def copy_project(checkout: Path, target: Path, times: int) -> Path:
    """Copies the NVIDIA master file and the changelog into a project, each `times` as long."""
    (target / "configs").mkdir(parents=True)
    shutil.copy(checkout / RUNNERS, target / RUNNERS)
    master = (checkout / MASTER).read_text()
    copies = [re.sub(r"(?m)^(\w\S*):", rf"\1-copy{number}:", master) for number in range(1, times)]
    (target / MASTER).write_text("\n".join([master, *copies]))
    (target / CHANGELOG).write_text("\n".join([(checkout / CHANGELOG).read_text()] * times))
    return target


def commit_an_edit(project: Path) -> Path:
    """Commits an edit to both files. This is the costliest everyday case, since each is then read twice."""
    git = ["git", "-C", str(project), "-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]
    for arguments in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "base"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    master = (project / MASTER).read_text()
    (project / MASTER).write_text(re.sub(r"conc-list: \[", "conc-list: [3, ", master, count=1))
    with (project / CHANGELOG).open("a") as changelog:
        changelog.write('\n- config-keys: ["*"]\n  description: [an edit]\n  pr-link: TBD\n')
    return project


def measure(command: list[str], env: dict[str, str], output: Path) -> Cost:
    with output.open("wb") as file:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=env, stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def commands(checkout: Path, scratch: Path) -> dict[str, list[str]]:
    def rollcall(project: Path, *arguments: str) -> list[str]:
        return [sys.executable, "-m", "rollcall", "-C", str(project), *arguments]

    single, tenfold = copy_project(checkout, scratch / "1x", 1), copy_project(checkout, scratch / "10x", 10)
    edited = commit_an_edit(copy_project(checkout, scratch / "edited", 1))
    generator = [sys.executable, str(checkout / "utils/matrix_logic/generate_sweep_configs.py"), "full-sweep"]
    files = ["--config-files", str(single / MASTER), "--runner-config", str(single / RUNNERS)]
    return {
        "generator": [*generator, *files, "--no-evals"],
        "plan --json": rollcall(single, "plan", "--json"),
        "plan": rollcall(single, "plan"),
        "check --offline": rollcall(single, "check", "--offline"),
        "check --offline, edited, in git": rollcall(edited, "check", "--offline", "--base", "HEAD"),
        "plan --base HEAD, edited, in git": rollcall(edited, "plan", "--base", "HEAD"),
        "plan --json, 10x": rollcall(tenfold, "plan", "--json"),
        "check --offline, 10x": rollcall(tenfold, "check", "--offline"),
        "plan, own configs": rollcall(REPO, "plan"),
        "check --offline, own configs": rollcall(REPO, "check", "--offline"),
        "--help": rollcall(REPO, "--help"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        # Both sides run from cached bytecode, as after an install; the first round fills the cache and is dropped.
        env = os.environ | {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
        cases = commands(args.checkout.resolve(), scratch)
        rounds = [
            {name: measure(command, env, scratch / f"{name}.out") for name, command in cases.items()}
            for _ in range(args.rounds + 1)
        ][1:]
        jobs = {name: len(json.loads((scratch / f"{name}.out").read_text())) for name in ("generator", "plan --json")}
    medians = {name: Cost(*map(statistics.median, zip(*(r[name] for r in rounds), strict=True))) for name in cases}
    peer = medians["generator"]
    print(f"Jobs: {jobs}. Medians of {args.rounds} rounds; load average {os.getloadavg()[0]:.1f}.\n")
    print("| command | wall s | CPU s | peak MiB | times as fast: wall, CPU |\n|---|---|---|---|---|")
    for name, cost in medians.items():
        same_input = not re.search("10x|own|help", name)
        ratios = f"{peer.wall_s / cost.wall_s:.1f}, {peer.cpu_s / cost.cpu_s:.1f}" if same_input else ""
        print(f"| {name} | {cost.wall_s:.3f} | {cost.cpu_s:.3f} | {cost.peak_mib:.0f} | {ratios} |")


if __name__ == "__main__":
    main()
