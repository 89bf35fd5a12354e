"""Implements torch's store for ranks on several nodes, as files that only this user can reach.

A `TCPStore` lets anyone in who can reach its port, and a `FileStore` needs `flock`, which GPFS and some Lustre mounts
honour only within a node.
"""

from __future__ import annotations

import datetime
import hashlib
import itertools
import os
import time
from pathlib import Path

import torch.distributed as dist

from rollcall.spec import create_atomically, write_atomically

_LONGEST_PAUSE_S = 0.2


class FolderStore(dist.Store):
    def __init__(self, root: Path, patience: datetime.timedelta) -> None:
        super().__init__()
        root.mkdir(mode=0o700, exist_ok=True)
        self._root, self._patience = root, patience

    def set(self, key: str, value: str | bytes) -> None:
        write_atomically(self._path(key), (value.encode() if isinstance(value, str) else value).hex())

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes.fromhex(self._path(key).read_text())

    def add(self, key: str, value: int) -> int:
        """Adds to a counter. Each addition is a file of its own, which only one rank can create."""
        total = 0
        for number in itertools.count():
            path = self._path(f"{key}+{number}")
            if create_atomically(path, str(value)):
                break
            total += int(path.read_text())
        return total + value

    def check(self, keys: list[str]) -> bool:
        """Says whether all keys exist. It lists the folder, since NFS caches a missing name for up to a minute."""
        return all(path.name in os.listdir(path.parent) for path in map(self._path, keys))  # noqa: PTH208

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        deadline, pause_s = time.monotonic() + (timeout or self._patience).total_seconds(), 0.002
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no rank has set {', '.join(keys)} in {self._root}.")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def clone(self) -> FolderStore:
        return self

    def _path(self, key: str) -> Path:
        """Returns a key's file. Each process group has a folder, which keeps the listings short."""
        group, name = (hashlib.sha256(part.encode()).hexdigest()[:32] for part in key.rpartition("/")[::2])
        (self._root / group).mkdir(exist_ok=True)
        return self._root / group / name
