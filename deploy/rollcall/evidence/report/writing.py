"""Writes a report's folder, which is a bundle like a run's."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

from rollcall.evidence.bundles.origin import command_line, git_state
from rollcall.evidence.figures import json_safe
from rollcall.evidence.objects import read_object
from rollcall.evidence.report.content import Content
from rollcall.evidence.report.jobs import Job
from rollcall.evidence.report.markdown import as_markdown
from rollcall.evidence.report.page import as_html
from rollcall.evidence.report.table import as_csv, row
from rollcall.spec import RunFolder, UserError, write_atomically
from rollcall.spec.manifest import MANIFEST_FILE, MANIFEST_VERSION, file_entry, listed, write_manifest
from rollcall.sweep.readers import make_folder, readers_of

REPORT_VERSION = 2
PAGE = "report.html"
_FILES = (PAGE, "report.md", "jobs.csv", "report.json")
_LIBRARIES = ("rollcall", "numpy", "scipy", "matplotlib", "jinja2", "msgspec")
_OF_A_RUN = ("git", "code", "lock", "command", "return_code", "workload", "topology")


def check_destination(folder: Path) -> None:
    """Refuses a folder that holds anything but a report.

    The inventory covers the whole folder, and a run's manifest must never be overwritten.
    """
    if folder.exists() and (other := next((name for name in listed(folder) if name not in _FILES), None)):
        raise UserError(f"{folder} holds {other}, which is no part of a report. Give -o a new or empty folder.")


def write_report(content: Content, folder: Path, project: Path) -> None:
    texts = as_html(content), as_markdown(content), as_csv(content.jobs), json.dumps(as_json(content), indent=1) + "\n"
    quoted = [path for job in content.jobs if os.access(job.folder, os.X_OK) for path in _quoted(job)]
    make_folder(folder, readers_of(quoted, beside=folder))
    for name, text in zip(_FILES, texts, strict=True):
        write_atomically(folder / name, text.encode(errors="replace").decode())  # a model may write half a character
    description = {
        "kind": "report",
        "git": _commit_of(project),
        "command": command_line(),
        "return_code": 0,
        "python": platform.python_version(),
        "packages": {name: version for name in _LIBRARIES if (version := _version(name))},
        "runs": {job.id: _summary_of_manifest(job) for job in content.jobs},
    }
    write_manifest(folder, content.hide(description))


def as_json(content: Content) -> dict[str, Any]:
    def judged(gates: bool) -> list[dict[str, Any]]:
        return [{"scenario": j.scenario} | j.report.to_json() for j in content.judgements if j.is_gate == gates]

    def details(job: Job) -> dict[str, Any]:
        return {"settings": job.settings, "serving": [*map(vars, job.serving)], "symptoms": [*map(vars, job.symptoms)]}

    jobs = [row(job) | details(job) for job in content.jobs]
    learning = [each._asdict() | {"change": each.change.values} for each in content.learning]
    head = {"version": REPORT_VERSION, "title": content.title, "gates": judged(True), "evaluations": judged(False)}
    head["halvings"] = [each._asdict() for each in content.halvings]
    return dict(json_safe(head | {"learning": learning, "jobs": jobs}))


def _commit_of(project: Path) -> dict[str, Any] | None:
    """Returns the project's git state, or None if git refuses."""
    try:
        return git_state(project)
    except UserError:
        # git refuses another user's repository, which must not keep a teammate from a report.
        return None


def _quoted(job: Job) -> list[Path]:
    """Lists the job's files that a report draws on. Each may have been closed to others by hand."""
    folder = RunFolder(job.folder)
    samples = sorted(folder.samples.glob("step-*.jsonl"))[-1:]
    return [folder.spec, folder.result, folder.metrics, folder.requests, folder.logs / "job.log", *samples]


def _summary_of_manifest(job: Job) -> dict[str, Any] | None:
    """Returns a few fields of a run's manifest, and its hash, which ties the report to that very run."""
    path = job.folder / MANIFEST_FILE
    try:
        manifest = read_object(path, MANIFEST_VERSION)
    except (UserError, OSError):
        return None
    if manifest is None:
        return None
    return {"manifest_sha256": file_entry(path).get("sha256")} | {name: manifest.get(name) for name in _OF_A_RUN}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a source tree
        return None
