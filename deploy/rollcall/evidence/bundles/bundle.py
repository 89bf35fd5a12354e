"""Checks a run's or a report's folder against the inventory in its manifest."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.evidence.objects import read_object
from rollcall.spec import UserError
from rollcall.spec.manifest import MANIFEST_FILE, MANIFEST_VERSION, checksum, file_entry, listed


@dataclass(frozen=True)
class Audit:
    folder: str
    manifest_sha256: str  # whoever can edit a bundle can edit its manifest, so compare this with a copy kept elsewhere
    files: int
    changed: list[str]
    missing: list[str]
    added: list[str]

    @property
    def intact(self) -> bool:
        return not (self.changed or self.missing or self.added)


def verify(root: Path) -> Audit:
    path = root / MANIFEST_FILE
    manifest = read_object(path, MANIFEST_VERSION) if root.is_dir() else None
    if manifest is None:
        raise UserError(f"{root} has no {MANIFEST_FILE}. Give the folder of a report, or of a job that has ended.")
    recorded = manifest.get("files")
    if not isinstance(recorded, dict) or not all(isinstance(entry, dict) for entry in recorded.values()):
        raise UserError(f"{path}: it holds no inventory that this Rollcall reads. Restore it, or run the job again.")
    present = set(listed(root))
    # Only paths that were found in the folder are opened, whatever the manifest names.
    changed = [name for name, entry in recorded.items() if name in present and not _matches(root / name, entry)]
    if "checksum" in manifest and manifest["checksum"] != checksum(manifest):
        changed.insert(0, MANIFEST_FILE)
    missing, added = sorted(recorded.keys() - present), sorted(present - recorded.keys())
    return Audit(str(root), file_entry(path).get("sha256", ""), len(recorded), changed, missing, added)


def _matches(path: Path, entry: dict[str, Any]) -> bool:
    if entry.get("grows") and isinstance(entry.get("bytes"), int):
        return file_entry(path, max(entry["bytes"], 0)) | {"grows": True} == entry
    return file_entry(path) == entry
