"""Counts the jobs of an InferenceX checkout that `submit` accepts, and says why it refuses the rest.

Run: python benchmarks/inferencex_jobs.py PATH/TO/InferenceX

Each entry's runner becomes a Slurm runner with enroot. Nothing is queued, and no registry or Hub is asked.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rollcall.checks.context import Context
from rollcall.checks.engine import run_rules
from rollcall.checks.rules import CONFIG_RULES
from rollcall.config.problem import BLOCKING
from rollcall.config.project import Project, load_project
from rollcall.sweep.expand import Point, expand
from rollcall.sweep.job import build_jobs
from rollcall_runner import preflight


def runners_of(project: Project) -> dict[str, object]:
    return {
        name: {"executor": "slurm", "launcher": "enroot", "gpus-per-node": project.gpus_per_node.get(name, 8)}
        for name in {entry.runner for entry in project.entries}
    }


def verdicts(project: Project, points: list[Point]) -> Iterator[str]:
    """Judges one entry's jobs by the rules and the preflight of `submit`."""
    context = Context(project, selected=points, dry_run=True)
    blocking = [each for each in run_rules(context, CONFIG_RULES) if each.severity == BLOCKING]
    for job in build_jobs(project, points, context.resolved):
        refusals = [problem.partition(": ")[2] for problem in preflight.problems(job.spec)]
        refusal = next(iter([*(each.message for each in blocking), *refusals]), None)
        yield re.sub(r"^script \S+", "the script", refusal).split(". ")[0] if refusal else "can be submitted"


def main(checkout: Path) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({"runners": runners_of(load_project(checkout))}, file)
        file.flush()
        os.environ |= {"ROLLCALL_RUNNERS": file.name, "HF_HUB_OFFLINE": "1"}
        project, counts = load_project(checkout), Counter[tuple[str, str, str]]()
        for entry in project.entries:
            points = expand(project, [entry])
            for point, verdict in zip(points, verdicts(project, points), strict=True):
                counts[entry.document.path, point.scenario.kind, verdict] += 1
    for (path, kind, verdict), count in sorted(counts.items()):
        print(f"{path:28} {kind:15} {count:5,}  {verdict}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
