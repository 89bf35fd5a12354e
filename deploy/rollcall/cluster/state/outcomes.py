"""Reads a run folder's attempt.json, which the supervisor writes, and verifies its result.json."""

from __future__ import annotations

import hashlib
import itertools
from pathlib import Path

from rollcall.cluster.host.records import Damaged, Record, read_record
from rollcall.cluster.state.store import ATTEMPT_FILE
from rollcall.spec import RESULT_VERSION, JobResult, RunFolder, UserError, discard
from rollcall.spec.shapes import COUNT, NUMBER, has_shape, newer_format, parse_stored

PROCESS_SHAPE = {"host": str, "pid": COUNT, "birth": object}
_ENDED = {"step": COUNT, "reward": NUMBER | None, "slurm_id": str | None}
_BY_STATE = {"succeeded": _ENDED | {"failure": type(None)}, "failed": _ENDED | {"failure": (str, str, [str], str)}}
_BEGUN = {
    **{"log_start": range(2**62), "stage": str | None, "stalls": COUNT, "furthest_step": int},
    **{"process": PROCESS_SHAPE, "slurm_id?": str | None},
}


def read_attempt(run: Path | str) -> Record:
    """Reads attempt.json. If it is missing or damaged this is empty, and the queue and the result give the state."""
    try:
        attempt = read_record(f"{run}/{ATTEMPT_FILE}", {"batch": str, "state": str})
    except UserError:
        return {}
    return attempt if attempt and has_shape(attempt, _BY_STATE.get(attempt["state"], _BEGUN)) else {}


def read_result(run: Path | str, attempt: Record) -> JobResult | None:
    """Reads result.json, or raises Damaged. An ended attempt has the result's hash, so any change is detected."""
    path = f"{run}/result.json"
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = file.read()
        if "result" in attempt and attempt["result"] != result_hash(content):
            raise Damaged(f"{path} has changed since the job wrote it.")
        fields = parse_stored(content)
        if fields.get("version", 0) > RESULT_VERSION:
            raise Damaged(newer_format(path))
        return JobResult(**fields)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, AttributeError) as error:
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
    discard(folder.manifest)
    discard(folder.result)
    return kept


def result_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
