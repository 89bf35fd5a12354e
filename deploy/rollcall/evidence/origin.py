"""What only the submitting shell knows, noted in the spec for the job's manifest."""

from __future__ import annotations

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

from rollcall.checks.secrets import hide_secrets
from rollcall.config.git import Git
from rollcall.config.runner import Runner
from rollcall.spec import JobSpec


def with_origin(spec: JobSpec, project: Path, runner: Runner) -> JobSpec:
    origin = {"git": git_state(project), "submitted_with": command_line(), "runner": _as_configured(runner)}
    return dataclasses.replace(spec, provenance=spec.provenance | origin)


@functools.cache
def git_state(project: Path) -> dict[str, Any] | None:
    """None outside a repository. `dirty` says that tracked files differ from the commit."""
    git = Git.find(project)
    if not git or not git.head:
        return None
    dirty = bool(git.ask("--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))
    return {"commit": git.head, "tree": git.ask("rev-parse", "HEAD^{tree}"), "dirty": dirty}


@functools.cache
def command_line() -> list[str]:
    return ["rollcall", *hide_secrets("\n".join(word.replace("\n", " ") for word in sys.argv[1:])).splitlines()]


@functools.cache
def _as_configured(runner: Runner) -> dict[str, Any]:
    """As runners.yaml would have it. `env` holds names of variables, never their values."""
    plain = vars(Runner(runner.name, "", ""))
    return {name.replace("_", "-"): value for name, value in vars(runner).items() if value != plain[name]}
