"""Defines manifest.json, which says what made a folder and lists the SHA-256 of its files.

Standard library only, because this file is imported inside the image too.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder, write_json

MANIFEST_VERSION = 2
MANIFEST_FILE = "manifest.json"
LAYOUT_SETTINGS = ("gpus", "cpu-ranks", "tp", "pp", "ep", "cp", "rollout-tp", "prefill", "decode")

# No evidence: the scheduler's notes, the sinks' copies, checkpoints to resume from, and what a killed writer left.
_NOT_LISTED = re.compile(
    r"manifest\.json|attempt\.json|logs/attempts|sinks|checkpoints/(step-\d+|start)|(.*/)?\.[^/]*\.partial"
)
_GROWING = "logs/job.log"  # the launcher still adds to it, so until the bundle is closed only its beginning counts


def write_run_manifest(
    spec: JobSpec, folder: RunFolder, command: list[str], return_code: int | None, environment: Mapping[str, Any]
) -> None:
    known, settings = spec.provenance, spec.settings
    identity = {"scenario": spec.scenario, "model": spec.model, "precision": spec.precision}
    description = {
        "kind": "run",
        "id": spec.id,
        "git": known.get("git"),
        "code": {name: known.get(name) for name in ("kit", "reward")},
        "lock": known.get("lock"),
        **({"lineage": known["lineage"]} if "lineage" in known else {}),
        "submitted_with": known.get("submitted_with"),
        "command": command,
        "return_code": return_code,
        "workload": identity
        | {"framework": spec.framework, "contents": known.get("contents")}
        | {"settings": {name: value for name, value in settings.items() if name not in LAYOUT_SETTINGS}},
        "topology": {"gpus": spec.gpus, "nodes": spec.nodes}
        | {name: settings[name] for name in LAYOUT_SETTINGS if name in settings},
    }
    write_manifest(folder.root, description | dict(environment))


def write_manifest(root: Path, description: Mapping[str, Any]) -> None:
    files = {name: file_entry(root / name) | ({"grows": True} if name == _GROWING else {}) for name in listed(root)}
    seal(root, {"version": MANIFEST_VERSION, **description, "files": files})


def seal(root: Path, manifest: dict[str, Any]) -> None:
    write_json(root / MANIFEST_FILE, manifest | {"checksum": checksum(manifest)})


def checksum(manifest: Mapping[str, Any]) -> str:
    """Hashes the manifest's other fields, so that an edit of the manifest shows too."""
    fields = {name: value for name, value in manifest.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def listed(root: Path, below: str = "") -> Iterator[str]:
    """Lists the paths that an inventory covers. A link is listed, and never followed."""
    with os.scandir(root / below) as entries:
        found = sorted((below + entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    for name, is_folder in found:
        if not _NOT_LISTED.fullmatch(name):
            yield from listed(root, f"{name}/") if is_folder else [name]


def file_entry(path: Path, most_bytes: int | None = None) -> dict[str, Any]:
    if path.is_symlink():
        return {"link": str(path.readlink())}
    if not path.is_file():  # reading a pipe would never end
        return {"special": True}
    digest, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while block := file.read(2**20 if most_bytes is None else min(2**20, most_bytes - size)):
            digest.update(block)
            size += len(block)
    return {"sha256": digest.hexdigest(), "bytes": size}
