"""Checks the inputs that a snapshot lacks, such as a model's folder. A job stops if one has changed since `submit`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.fingerprints import fingerprint, former_fingerprint, stamp_of
from rollcall.spec.reads import content_of, noted_reads


def uncopied_input(path: Path) -> dict[str, Any]:
    """Makes an item of the provenance's `uncopied`. The stamp is taken first, so that a write in between shows."""
    return {"path": str(path.resolve()), "stamp": stamp_of(path), "sha256": fingerprint(path)}


def is_untouched(item: dict[str, Any], path: Path) -> bool:
    """Says whether the input is known to be unchanged, without reading it."""
    return bool(item["stamp"]) and item["stamp"] == stamp_of(path)


def check_unchanged(spec: JobSpec, folder: RunFolder) -> None:
    try:
        changed = next(_changed(spec, folder), None)
    except OSError as error:
        cause = f"{error.filename} is an input of the job, and cannot be read here ({error.strerror})."
        raise UserError(f"{cause} Put it back and use `rollcall retry`, or correct the config and submit.") from error
    if changed:
        raise UserError(
            f"{changed} has changed since the job was submitted, and Rollcall keeps no copy of it. Use "
            "`rollcall submit` to run the job on what is there now, or put it back and use `rollcall retry`."
        )


def _changed(spec: JobSpec, folder: RunFolder) -> Iterator[str]:
    known = spec.provenance
    for item in known.get("uncopied", ()):
        path = Path(item["path"])
        if not is_untouched(item, path) and fingerprint(path) != item["sha256"]:
            yield item["path"]
    former = "identity" not in known and Path(spec.model).is_absolute() and known.get("contents", {}).get("model")
    if former and former_fingerprint(Path(spec.model)) != former:
        yield spec.model
    for name, content in sorted(noted_reads(folder)):  # by an earlier attempt
        if content_of(Path(spec.project_dir), name) not in (None, content):
            yield name
