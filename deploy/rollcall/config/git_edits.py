"""Finds the files on disk that differ from a commit's.

git judges, since a file's bytes may differ from what it stores, as with `core.autocrlf` and Git LFS.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path

from rollcall.config.git import Git

_LINK, _SUBMODULE, _ABSENT = "120000", "160000", "000000"


class Edits:
    """Names are relative to the project. What the commit lacks, such as ignored data, counts as unchanged."""

    def __init__(self, git: Git, commit: str) -> None:
        self._git, self._commit, self._root = git, commit, git.root.resolve()
        self._top = Path(git.ask("rev-parse", "--show-toplevel"))
        words = git.ask("diff-index", "--raw", "-z", "--no-renames", commit, "--").split("\0")
        # These may differ: a file that was only touched is listed too. Each has its former mode and blob.
        self._suspects = {
            self._top / path: (facts.split()[0][1:], facts.split()[2])
            for facts, path in zip(words[::2], words[1::2], strict=False)
        }
        self.has_changed = functools.cache(self._has_changed)
        self.is_renamed = functools.cache(self._is_renamed)

    def matching(self, pattern: str) -> list[str]:
        """Lists the files that match a glob, and were edited, added or removed."""
        names = {os.path.relpath(path, self._root): path for path in self._suspects}
        return [name for name, path in names.items() if Path("/", name).match(f"/{pattern}") and self._differs(path)]

    def _has_changed(self, name: str) -> bool:
        path = self._path(name)
        ways = {path, Path(os.path.realpath(path))}
        near = {each for way in ways for each in (way, *way.parents)} & self._suspects.keys()
        if any(self._suspects[each][0] != _ABSENT and self._differs(each) for each in near):
            return True
        inside = [each for each in self._suspects if ways.intersection(each.parents) and _is_read(each)]
        return any(map(self._differs, inside)) and any(map(self._former_blob, ways))

    def _is_renamed(self, old: str, new: str) -> bool | None:
        """Says whether `new` holds what `old` did. Returns None for a folder, or if the commit lacks `old`."""
        then, now = self._former_blob(self._path(old)), self._blob(self._path(new))
        return then == now if then and now else None

    def _differs(self, path: Path) -> bool:
        mode, blob = self._suspects[path]
        if mode == _LINK:
            return not path.is_symlink() or str(path.readlink()) != str(Path(self._git.ask("cat-file", "blob", blob)))
        return mode == _SUBMODULE or self._blob(path) != blob

    def _blob(self, path: Path) -> str:
        return self._git.ask("hash-object", "--", str(path))

    def _former_blob(self, path: Path) -> str:
        name = os.path.relpath(path, self._top)
        return self._git.ask("rev-parse", "--quiet", "--verify", f"{self._commit}:{name}")

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._root / os.path.expanduser(name)))  # noqa: PTH111 (never raises)


def _is_read(path: Path) -> bool:
    """Says whether a job may load this file of a folder, as it does all but Markdown and hidden files."""
    return path.suffix != ".md" and not path.name.startswith(".")
