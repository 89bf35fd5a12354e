"""Reads a run folder's attempt.json, which the supervisor writes, and verifies its result.json."""

from __future__ import annotations

import hashlib
import itertools
import json
from pathlib import Path

from rollcall.cluster.host.records import Damaged, Record, has_shape, read_record
from rollcall.cluster.state.store import ATTEMPT_FILE
from rollcall.spec import RESULT_VERSION, JobResult, RunFolder, UserError

_ENDED = {"step": int, "reward": int | float | None, "slurm_id": str | None, "failure": list | None}
_BEGUN = {"log_start": int, "stage": str | None, "stalls": int, "furthest_step": int, "process": dict}


def read_attempt(run: Path | str) -> Record:
    """Reads attempt.json. If it is missing or damaged this is empty, and the queue and the result give the state."""
    try:
        attempt = read_record(f"{run}/{ATTEMPT_FILE}", {"batch": str, "state": str})
    except UserError:
        return {}
    return attempt if attempt and _is_whole(attempt) else {}


def read_result(run: Path | str, attempt: Record) -> JobResult | None:
    """Reads result.json, or raises Damaged. An ended attempt has the result's hash, so any change is detected."""
    path = f"{run}/result.json"
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = file.read()
        if "result" in attempt and attempt["result"] != result_hash(content):
            raise Damaged(f"{path} has changed since the job wrote it.")
        result = JobResult(**json.loads(content))
        if result.version > RESULT_VERSION:
            raise Damaged(f"{path} has format version {result.version}, which this Rollcall does not know.")
        return result
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise Damaged(f"{path}: cannot be read ({error}).") from error


def has_succeeded(folder: RunFolder, attempt: Record) -> bool:
    try:
        result = read_result(folder.root, attempt)
    except Damaged:
        return False
    return bool(result and result.succeeded)


def clear_outcome(folder: RunFolder, keep_model: bool) -> Path | None:
    """Removes a job's result before it runs again. `keep_model` moves its export aside, to the path returned."""
    kept = None
    if keep_model and folder.export.exists():
        names = (folder.export.with_name(f"{folder.export.name}-earlier-{number}") for number in itertools.count(1))
        kept = folder.export.rename(next(name for name in names if not name.exists()))
    folder.manifest.unlink(missing_ok=True)
    folder.result.unlink(missing_ok=True)
    return kept


def result_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_whole(attempt: Record) -> bool:
    if attempt["state"] not in ("succeeded", "failed"):
        return has_shape(attempt, _BEGUN) and has_shape(attempt["process"], {"host": str, "pid": int, "birth": object})
    if not has_shape(attempt, _ENDED):
        return False
    kinds = [type(part) for part in attempt["failure"] or ()]
    return kinds == ([str, str, list, str] if attempt["state"] == "failed" else [])
