"""Reads commits and the index from git. Nothing here changes a repository.

Only plumbing commands are used, since a user's settings, such as `log.showSignature`, change what the others print.
"""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from rollcall.spec import UserError


class Git:
    """Runs in the project root, which may be below the repository's."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # A hook gets these relative to the folder that it starts in, and GIT_DIR alone makes any folder the top.
        paths = {name: os.environ[name] for name in ("GIT_DIR", "GIT_INDEX_FILE") if os.environ.get(name)}
        self.env = {name: value for name, value in os.environ.items() if not name.endswith("_PATHSPECS")}
        self.env |= {name: str(Path(path).absolute()) for name, path in paths.items()}
        self.env |= {"GIT_LITERAL_PATHSPECS": "1", "LC_ALL": "C"}
        self.is_merging = False
        if "GIT_DIR" in paths:
            self.env.setdefault("GIT_WORK_TREE", str(Path.cwd()))

    @classmethod
    def find(cls, root: Path) -> Git | None:
        """Opens the project's repository, or returns None if there is none or git is not installed."""
        if not any((folder / ".git").exists() for folder in (root, *root.parents)):
            return None
        git = cls(root)
        try:
            answer = git.run("rev-parse", "--is-inside-work-tree", "--git-path", "MERGE_HEAD")
        except FileNotFoundError:
            return None
        if b"dubious ownership" in answer.stderr:  # history that exists must not be skipped in silence
            raise UserError(f"git refuses to read this repository:\n{answer.stderr.decode(errors='replace').strip()}")
        inside, _, merge_head = os.fsdecode(answer.stdout).removesuffix("\n").partition("\n")
        git.is_merging = (root / merge_head).is_file()
        return git if inside == "true" else None

    def run(self, *arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["git", *arguments], cwd=self.root, env=self.env, input=stdin, capture_output=True)

    def ask(self, *arguments: str) -> str:
        """Returns the output, or "" if the command failed."""
        answer = self.run(*arguments)
        return os.fsdecode(answer.stdout).strip("\n") if answer.returncode == 0 else ""

    def commit(self, name: str) -> str:
        return "" if name.startswith("-") else self.ask("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")

    @functools.cached_property
    def head(self) -> str:
        return self.commit("HEAD")

    @functools.cached_property
    def prefix(self) -> str:
        """Gives the project's folder within the repository."""
        return self.ask("rev-parse", "--show-prefix")

    def last_change(self, paths: Iterable[str]) -> list[str]:
        """Returns the newest commit that changed one of the files, followed by its parents."""
        return self.ask("rev-list", "-1", "--first-parent", "--format=%P", "HEAD", "--", *paths).split()[1:]

    @functools.cached_property
    def shallow(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") == "true"


class GitTree:
    """Reads the project's files from a commit, or from the index if none is given."""

    def __init__(self, git: Git, commit: str | None = None) -> None:
        self.git = git
        listing = git.ask("ls-tree", "-r", "-z", commit) if commit else git.ask("ls-files", "--stage", "-z")
        self.blobs: dict[str, str] = {}
        self.links: set[str] = set()
        self.contents: dict[str, bytes] = {}
        for line in filter(None, listing.split("\0")):
            facts, path = line.split("\t", 1)
            if not facts.startswith("160000"):  # a submodule
                self.blobs[path] = facts.split()[2 if commit else 1]
            if facts.startswith("120000"):
                self.links.add(path)

    def files(self, folder: str) -> list[str]:
        return sorted(path for path in self.blobs if not folder or path.startswith(f"{folder}/"))

    def read(self, path: str) -> bytes | None:
        self.prefetch([path])
        if path in self.links:
            target = os.path.normpath(Path(path).parent / os.fsdecode(self.contents[path]))
            return None if target in self.links else self.read(target)
        return self.contents.get(path)

    def prefetch(self, paths: Iterable[str]) -> None:
        wanted = [path for path in paths if path in self.blobs and path not in self.contents]
        if not wanted:
            return
        request = "".join(f"{self.blobs[path]}\n" for path in wanted).encode()
        output, start = self.git.run("cat-file", "--batch", stdin=request).stdout, 0
        for path in wanted:
            end = output.find(b"\n", start)
            header = output[start:end].split()
            if len(header) != 3:
                raise UserError(f"git cannot read {path} from its history. Run `git fetch`, or `git fsck`.")
            start = end + 1 + int(header[2]) + 1
            self.contents[path] = output[end + 1 : start - 1]
