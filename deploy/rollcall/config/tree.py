"""Reads a project's files as they are on disk. git.py has the same view of a commit or of the index."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from rollcall.spec import UserError

MAX_FILE_BYTES = 8 * 2**20


class Tree(Protocol):
    def files(self, folder: str) -> list[str]:
        """Lists the files at any depth below `folder`, sorted. All paths are relative to the project root."""

    def read(self, path: str) -> bytes | None:
        """Returns a file's bytes, or None if it is missing. A file past the size limit may be cut just past it."""

    def prefetch(self, paths: Iterable[str]) -> None:
        """Says that these will be read, for a tree that reads many files faster together."""


class WorkTree:
    def __init__(self, root: Path) -> None:
        self.root = root

    def files(self, folder: str) -> list[str]:
        found = []
        for parent, folders, names in os.walk(self.root / folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            prefix = Path(parent).relative_to(self.root).as_posix()
            found += [f"{prefix}/{name}".removeprefix("./") for name in names]
        return sorted(found)

    def read(self, path: str) -> bytes | None:
        try:
            with (self.root / path).open("rb") as file:
                return file.read(MAX_FILE_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UserError(f"{path}: cannot be read ({error.strerror}).") from error

    def prefetch(self, paths: Iterable[str]) -> None:
        pass
