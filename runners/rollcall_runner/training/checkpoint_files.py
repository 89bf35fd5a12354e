"""Checksums checkpoints, and finds the newest one that is intact."""

from __future__ import annotations

import io
import json
import logging
import shlex
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall.spec.checkpoint_folders import saved_folders, steps_of
from rollcall.spec.manifest import checksum, file_entry
from rollcall.spec.shapes import newer_format
from rollcall_runner.models.adapter_files import Adapted
from rollcall_runner.runtime.no_pickles import load_metadata
from rollcall_runner.runtime.team import Team

CHECKPOINT_VERSION = 3
PROGRESS_FILE, METRICS_FILE = "progress.json", "metrics.jsonl"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    steps_done: int
    precision: str  # a job keeps the one that it began in, even if it resumes on another kind of processor
    counters: dict[str, float]
    evaluated: bool  # False if the job failed in the evaluation after this step
    stream: dict[str, Any]  # the state of the stream of samples
    version: int
    adapted: Adapted | None = None  # set where it holds only adapters


class _Damaged(Exception):
    pass


def inventory(checkpoint: Path, names: list[str], team: Team) -> dict[str, Any]:
    """Returns each file's size and SHA-256. The ranks share the reading."""

    def entry(name: str) -> dict[str, Any]:
        try:
            return file_entry((checkpoint / name).resolve(strict=True))
        except OSError as error:
            return {"error": error.strerror}

    own = names[team.rank :: team.size]
    with ThreadPoolExecutor() as threads:
        shares = team.gather(dict(zip(own, threads.map(entry, own), strict=True)))
    return {name: found for share in shares for name, found in share.items()}


def newest_whole(folder: Path, team: Team, advice: str | None = None) -> Checkpoint | None:
    """Finds the newest intact checkpoint. It returns None only if nothing was saved; for damaged work it raises."""
    damage = []
    for path in team.on_first(lambda: saved_folders(folder)[::-1]):
        try:
            return _checked(path, team)
        except _Damaged as cause:
            damage.append(f"{path.name} is damaged ({cause})")
            log.warning("%s is damaged (%s), and is passed over.", path, cause)
    if damage:
        aside = shlex.join(["mv", "-T", "--backup=numbered", str(folder), f"{folder}-damaged"])
        usual = f"Restore one from a backup, or to train from the start, run `{aside}`. Then retry the job."
        raise UserError(f"no checkpoint in {folder} is whole: {'; '.join(damage)}. {advice or usual}")
    return None


def _checked(path: Path, team: Team) -> Checkpoint:
    progress = team.on_first(lambda: _progress_or_damage(path))
    if isinstance(progress, str):
        raise _Damaged(progress)
    files = progress.get("files", {})
    for name, found in inventory(path, sorted(files), team).items():
        if found != files[name]:
            raise _Damaged(f"{name}: {found.get('error', 'its checksum differs')}")
    return Checkpoint(
        path,
        steps_of(path),
        progress["precision"],
        progress["counters"],
        progress.get("evaluated", True),
        progress.get("stream", {"batches_taken": steps_of(path)}),
        progress["version"],
        Adapted(**progress["lora"]) if "lora" in progress else None,
    )


def _progress_or_damage(path: Path) -> dict[str, Any] | str:
    place = PROGRESS_FILE
    try:
        progress = json.loads((path / PROGRESS_FILE).read_bytes())
        is_sealed = progress.keys() != {"version", "steps_done", "precision", "counters"} or progress["version"] != 1
        if (is_sealed and progress.get("checksum") != checksum(progress)) or progress["steps_done"] != steps_of(path):
            return f"{PROGRESS_FILE}: its checksum differs, or it is another step's"
        if progress["version"] <= CHECKPOINT_VERSION:
            place = ".metadata"
            with (path / place).open("rb") as file:
                pieces = load_metadata(file).storage_data.values()
            for piece in () if is_sealed else pieces:
                place = piece.relative_path
                _test_piece(path / place, piece.offset, piece.length)
            return progress
    except Exception as error:  # damaged bytes can make a parser raise anything
        return f"{place}: {getattr(error, 'strerror', None) or error}"
    raise UserError(newer_format(path))


def _test_piece(file: Path, offset: int, length: int) -> None:
    """Verifies a piece of a version 1 checkpoint by its zip CRCs, which torch ignores. It has no checksums of ours."""
    with file.open("rb") as stream:
        stream.seek(offset)
        if zipfile.ZipFile(io.BytesIO(stream.read(length))).testzip():
            raise ValueError("its checksum differs")
