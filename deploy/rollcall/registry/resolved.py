"""The digests and revisions that are known without a network, and the record that each submission leaves of them."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from rollcall.config.paths import runs_dir
from rollcall.registry.lock import Pin
from rollcall.registry.reference import ImageRef
from rollcall.spec import write_json

RECORD_VERSION = 1
REVISION = re.compile(r"[0-9a-f]{40}")


def hf_home() -> Path:
    default = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return Path(os.environ.get("HF_HOME") or default).expanduser()


@dataclass(frozen=True)
class HubRepo:
    kind: str  # "model" or "dataset"
    name: str

    def __str__(self) -> str:
        return f"{self.kind}s/{self.name}"

    @property
    def cache_folder(self) -> Path:
        moved = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
        return (Path(moved).expanduser() if moved else hf_home() / "hub") / str(self).replace("/", "--")

    def cached_revision(self) -> str | None:
        """The revision that the local Hugging Face cache holds."""
        folder = self.cache_folder
        try:
            if (folder / "refs/main").exists():
                revisions = [(folder / "refs/main").read_text().strip()]
            else:  # a download by revision, as jobs make, writes no ref
                revisions = [path.name for path in sorted((folder / "snapshots").iterdir(), key=os.path.getmtime)]
        except (OSError, ValueError):
            return None
        return revisions[-1] if revisions and REVISION.fullmatch(revisions[-1]) else None


class Resolved:
    """Starts as the last submission left it. It is only a cache: a missing or damaged record reads as empty."""

    def __init__(self, root: Path, lock: dict[str, Pin]) -> None:
        self.root = root
        self.lock = lock
        self.revisions: dict[str, str] = _read_record(root).get("revisions", {})
        self.digests: dict[str, str] = _read_record(root).get("digests", {})  # of images that are not locked
        self.configs: dict[str, str] = _read_record(root).get("configs", {})  # each fetched config.json

    def digest(self, image: ImageRef) -> str | None:
        pin = self.lock.get(str(image))
        return image.digest or (pin.digest if pin else self.digests.get(str(image)))

    def revision(self, repo: HubRepo) -> str | None:
        return self.revisions.get(str(repo)) or repo.cached_revision()

    def record(self, commit: str | None) -> None:
        """`commit` is the one submitted from, where that is on the default branch."""
        record = _read_record(self.root)  # again: another shell may have submitted meanwhile
        for name, values in {"revisions": self.revisions, "digests": self.digests, "configs": self.configs}.items():
            record[name] = record.get(name, {}) | values
        if commit:
            record["commits"] = record.get("commits", {}) | {str(self.root): commit}
        _record_path(self.root).parent.mkdir(parents=True, exist_ok=True)
        write_json(_record_path(self.root), record | {"version": RECORD_VERSION})


def last_submitted_commit(root: Path) -> str | None:
    return _read_record(root).get("commits", {}).get(str(root))


def _record_path(root: Path) -> Path:
    return runs_dir(root) / ".resolved.json"


def _read_record(root: Path) -> dict[str, dict[str, str]]:
    try:
        record = json.loads(_record_path(root).read_bytes())
        if record.pop("version") == RECORD_VERSION:
            return {part: {name: str(value) for name, value in values.items()} for part, values in record.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return {}
