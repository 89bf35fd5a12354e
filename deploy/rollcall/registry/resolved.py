"""Keeps the digests and revisions that are known offline, in a record that each submission updates."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from rollcall.config.paths import runs_dir
from rollcall.config.team import make_shared, share
from rollcall.registry.lock import Pin
from rollcall.registry.reference import ImageRef
from rollcall.spec import UserError, write_json
from rollcall.spec.hub_cache import hub_cache
from rollcall.spec.shapes import newer_format, parse_stored

RECORD_VERSION = 1
REVISION = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class HubRepo:
    kind: str  # "model" or "dataset"
    name: str

    def __str__(self) -> str:
        return f"{self.kind}s/{self.name}"

    @property
    def cache_folder(self) -> Path:
        return hub_cache() / str(self).replace("/", "--")

    def cached_revision(self) -> str | None:
        """Returns the newest revision in the local Hugging Face cache, preferring one that has weights."""
        folder, ref = self.cache_folder, self.cache_folder / "refs/main"
        try:
            # A download by revision, as jobs make, writes no ref.
            times = {path.name: path.stat().st_mtime for path in folder.glob("snapshots/*")}
            if ref.exists():
                main = ref.read_text().strip()
                times[main] = max(times.get(main, 0), ref.stat().st_mtime)
        except (OSError, ValueError):
            return None
        revisions = filter(REVISION.fullmatch, times)
        return max(revisions, key=lambda each: (self._has_weights(each), times[each]), default=None)

    def holds(self, revision: str) -> bool:
        return (self.cache_folder / "snapshots" / revision).is_dir()

    def _has_weights(self, revision: str) -> bool:
        return any((self.cache_folder / "snapshots" / revision).glob("*.safetensors"))


class Resolved:
    """Holds digests and revisions as the last submission left them. A missing or damaged record reads as empty."""

    def __init__(self, root: Path, lock: dict[str, Pin]) -> None:
        self.root = root
        self.lock = lock
        self._recorded = _read_record(root)
        self.revisions = dict(self._recorded.get("revisions", {}))
        self.digests = dict(self._recorded.get("digests", {}))  # of images that are not locked
        self.configs = dict(self._recorded.get("configs", {}))  # each fetched config.json
        self.access = dict(self._recorded.get("access", {}))  # "public" or "restricted", as the Hub last said
        self.moved: list[str] = []  # the Hub's repositories that have a newer revision than the one kept
        self.hub_is_silent = False  # it was asked, and no answer came

    def digest(self, image: ImageRef) -> str | None:
        pin = self.lock.get(str(image))
        return image.digest or (pin.digest if pin else self.digests.get(str(image)))

    def revision(self, repo: HubRepo) -> str | None:
        return self.revisions.get(str(repo)) or repo.cached_revision()

    def record(self, commit: str | None) -> None:
        """Saves what was resolved. `commit` is the one submitted from, where that is on the default branch."""
        record = _read_record(self.root)  # again: another shell may have submitted meanwhile
        parts = {"revisions": self.revisions, "digests": self.digests, "configs": self.configs, "access": self.access}
        for name, values in parts.items():
            record[name] = record.get(name, {}) | dict(values.items() - self._recorded.get(name, {}).items())
        if commit:
            record["commits"] = record.get("commits", {}) | {str(self.root): commit}
        make_shared(_record_path(self.root).parent)
        write_json(_record_path(self.root), record | {"version": RECORD_VERSION})
        share(_record_path(self.root))


def last_submitted_commit(root: Path) -> str | None:
    return _read_record(root).get("commits", {}).get(str(root))


def _record_path(root: Path) -> Path:
    return runs_dir(root) / ".resolved.json"


def _read_record(root: Path) -> dict[str, dict[str, str]]:
    try:
        record = parse_stored(_record_path(root).read_bytes())
        if record.pop("version") > RECORD_VERSION:  # a submission would drop its revisions, and write over it
            raise UserError(newer_format(_record_path(root)))
        return {part: {name: str(value) for name, value in values.items()} for part, values in record.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
