"""Finds doomed jobs on the login node: a JSON list of job specs on stdin, a JSON list of messages on stdout.

The same code judges a job when it starts, so the two cannot disagree. Nothing here imports torch. With
`--installed`, it also looks for the packages and GPUs that they need.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rollcall.spec import JobSpec, UserError
from rollcall.spec.limits import unsupported_job
from rollcall.spec.user_modules import check_environment, check_reward
from rollcall_runner.bench.script_check import check_script
from rollcall_runner.bench.sessions import SessionSource, check_sessions
from rollcall_runner.model_files import check_model, local_model
from rollcall_runner.needs import unmet_needs
from rollcall_runner.rl.dataset import check_dataset, data_sources


def problems(spec: JobSpec) -> Iterator[str]:
    place = spec.origin or spec.key
    yield from (f"{place}: {problem}" for problem in unsupported_job(spec))
    project = Path(spec.project_dir)
    if spec.scenario != "rl":
        yield from (f"{place}: {problem}" for problem in _benchmark_complaints(spec, project) if problem)
        return
    environment, longest = spec.settings.get("environment"), spec.settings["max-prompt-len"]
    found = (
        *(_complaint(check_dataset, source, project, longest) for source in data_sources(spec.settings)),
        _complaint(check_reward, spec.settings["reward"], project),
        environment and _complaint(check_environment, environment["class"], project),
        _model_complaint(spec),
    )
    yield from (f"{place}: {problem}" for problem in found if problem)


def _benchmark_complaints(spec: JobSpec, project: Path) -> Iterator[str | None]:
    script = spec.settings.get("script")
    yield _complaint(check_script, script, project) if script else _model_complaint(spec)
    if spec.scenario == "replay":
        yield _complaint(check_sessions, SessionSource.of(spec.settings), project)
        yield _complaint(check_reward, spec.settings["reward"], project)


@functools.cache  # a sweep's jobs mostly share their data and reward
def _complaint(check: Callable[..., None], *arguments: object) -> str | None:
    try:
        check(*arguments)
    except UserError as error:
        return str(error)
    return None


def _model_complaint(spec: JobSpec) -> str | None:
    try:
        if folder := local_model(spec):
            check_model(spec, folder)
    except UserError as error:
        return str(error)
    return None


def main() -> None:
    specs = [JobSpec(**fields) for fields in json.load(sys.stdin)]
    found = [problem for spec in specs for problem in problems(spec)]
    if "--installed" in sys.argv:
        found += [f"{spec.origin or spec.key}: {need}" for spec in specs for need in unmet_needs(spec)]
    print(json.dumps(list(dict.fromkeys(found))))


if __name__ == "__main__":
    main()
