"""Notes in the spec what only the submitting shell knows, for the job's manifest and its monitoring."""

from __future__ import annotations

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

from rollcall.checks.secrets import hide_secrets, secret_spans
from rollcall.config.git import Git
from rollcall.config.runner import Runner
from rollcall.spec import JobSpec
from rollcall.spec.lookup import data_paths


def with_origin(spec: JobSpec, project: Path, runner: Runner) -> JobSpec:
    """Adds the commit, the command and the user's paths to a spec. Call it before its paths point into the snapshot."""
    paths = {"model": spec.model} | {".".join(place): path for place, path in data_paths(spec.settings).items()}
    paths |= {"teacher": teacher} if (teacher := spec.setting("teacher")) else {}
    origin: dict[str, Any] = {"git": git_state(project), "submitted_with": command_line(), "paths": paths}
    origin["runner"] = dict(runner.mapping)  # `env` holds names of variables, never their values
    origin["withheld"] = [name for name in spec.provenance.get("files", ()) if _holds_secret(project / name)]
    monitoring = {"listen": "loopback" if runner.executor == "local" else "none", **runner.monitoring.mapping}
    return dataclasses.replace(spec, provenance=spec.provenance | origin, monitoring=monitoring)


@functools.cache
def git_state(project: Path) -> dict[str, Any] | None:
    """Describes HEAD, or returns None outside a repository. `dirty` says that tracked files differ from the commit."""
    git = Git.find(project)
    if not git or not git.head:
        return None
    dirty = bool(git.ask("--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))
    return {"commit": git.head, "tree": git.ask("rev-parse", "HEAD^{tree}"), "dirty": dirty}


@functools.cache
def command_line() -> list[str]:
    return ["rollcall", *hide_secrets("\n".join(word.replace("\n", " ") for word in sys.argv[1:])).splitlines()]


@functools.cache
def _holds_secret(file: Path) -> bool:
    """Looks into a reward's code, which a bundle would otherwise hold a copy of."""
    return file.suffix == ".py" and any(secret_spans(file.read_text(encoding="utf-8", errors="replace")))
