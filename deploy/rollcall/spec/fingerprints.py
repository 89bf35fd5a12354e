"""Hashes a file or a model's folder with SHA-256. A large file's hash is cached until the file changes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path

from rollcall.spec import write_json

_MEMO_VERSION = 1
_SMALL_BYTES = 2**16  # as quick to read as what we would remember of it
_BLOCK = 2**16
_BLOCKS_SAMPLED = 32


def fingerprint(path: Path) -> str:
    if not path.is_dir():
        return file_hash(path)
    return hash_of_json({file.name: file_hash(file) for file in files_of(path)})


def file_hash(path: Path, prefix: str = "") -> str:
    """Returns the SHA-256 of `prefix` and a file's content. That of a large file is remembered on disk."""
    stamp = _stamp(path) if path.stat().st_size > _SMALL_BYTES else None
    if stamp and (known := _recalled(path, prefix, stamp)):
        return known
    digest = hashlib.sha256(prefix.encode())
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    if stamp and stamp == _stamp(path):
        memo = _memo(path, prefix)
        with contextlib.suppress(OSError):  # a home folder may be full or read-only
            memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_json(memo, {"version": _MEMO_VERSION, "stamp": stamp, "sha256": digest.hexdigest()})
    return digest.hexdigest()


def former_fingerprint(path: Path) -> str:
    """Hashes as the jobs of 0.1 did. That release read only samples of a model's large files."""
    if not path.is_dir():
        return file_hash(path, prefix=f"\0{path.stat().st_size}\0")
    digest = hashlib.sha256()
    for each in sorted(each for each in path.iterdir() if each.is_file()):
        size = each.stat().st_size
        digest.update(f"{each.name}\0{size}\0".encode())
        with each.open("rb") as file:
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS_SAMPLED)):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()


def stamp_of(path: Path) -> str | None:
    """Returns a stamp that changes whenever the content does, or None for what has only just been written."""
    stamps = {file.name: _stamp(file) for file in files_of(path)}
    return hash_of_json(stamps) if all(stamps.values()) else None


def unread_bytes(path: Path) -> int:
    """Says how much `fingerprint` would have to read."""
    return sum(file.stat().st_size for file in files_of(path) if not _recalled(file, "", _stamp(file)))


def files_of(path: Path) -> list[Path]:
    """Returns the file itself, or those of a model's folder that a job may load."""
    if not path.is_dir():
        return [path]
    return sorted(each for each in path.iterdir() if each.is_file() and each.suffix != ".md" and each.name[0] != ".")


def hash_of_json(value: object) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


canonical_json = json.JSONEncoder(sort_keys=True, check_circular=False, separators=(",", ":")).encode


def _stamp(path: Path) -> list[int] | None:
    """Returns a file's inode, size and times, or None if it was written too recently for them to be trusted."""
    status = path.stat()
    # The change time cannot be set back, but two writes within one tick of the filesystem's clock share it.
    tick_ns = 2 * 10**7 if status.st_ctime_ns % 10**9 else 2 * 10**9
    if abs(time.time_ns() - status.st_ctime_ns) < tick_ns:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _recalled(path: Path, prefix: str, stamp: list[int] | None) -> str | None:
    try:
        memo = json.loads(_memo(path, prefix).read_bytes())
        return memo["sha256"] if (memo["version"], memo["stamp"]) == (_MEMO_VERSION, stamp) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _memo(path: Path, prefix: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(cache, "rollcall", "hashes", hash_of_json([str(path.resolve()), prefix])[:32])
