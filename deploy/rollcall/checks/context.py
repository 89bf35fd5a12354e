"""Gathers the project, its jobs and its base for the rules to look at."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rollcall.config.changelog import ChangelogEntry, new_entries
from rollcall.config.entry import Entry
from rollcall.config.problem import Problem
from rollcall.config.project import Project
from rollcall.config.tree import MAX_FILE_BYTES
from rollcall.registry.lock import Pin, read_lock
from rollcall.registry.resolved import Resolved
from rollcall.spec import UserError
from rollcall.spec.text import decode
from rollcall.sweep.expand import Point, TooManyJobsError, expand, with_variants

if TYPE_CHECKING:
    from rollcall.checks.history import Base
    from rollcall.checks.shell import Script
    from rollcall.registry.answer import Answer


@dataclass
class Context:
    project: Project
    base: Base | None = None  # None without git
    offline: bool = True
    selected: list[Point] | None = None  # the jobs being submitted; None in `check`, which judges every entry
    dry_run: bool = False
    update_revisions: bool = False  # follow the Hub and tags, in place of what earlier submissions used
    only_files: Sequence[str] = ()  # the files named on the command line
    is_base: bool = False  # the project as it was, whose faults only tell which of today's are old
    answers: dict[str, Answer] = field(default_factory=dict)  # what registries said, by reference
    _lines: dict[str, list[str]] = field(default_factory=dict)
    _scripts: dict[str, Script] = field(default_factory=dict)

    @property
    def submitting(self) -> bool:
        return self.selected is not None

    @property
    def may_ask_hub(self) -> bool:
        return not self.offline and os.environ.get("HF_HUB_OFFLINE", "").lower() not in ("1", "true", "yes", "on")

    @functools.cached_property
    def entries(self) -> list[Entry]:
        if self.selected is None:
            return self.project.entries
        return list(dict.fromkeys(point.entry for point in self.selected))

    @functools.cached_property
    def expansion(self) -> tuple[list[Point], list[Problem]]:
        try:
            return expand(self.project, self.entries) if self.selected is None else self.selected, []
        except TooManyJobsError as error:
            return [], [error.problem]

    @property
    def points(self) -> list[Point]:
        return self.expansion[0]

    @functools.cached_property
    def new_changes(self) -> list[ChangelogEntry]:
        return new_entries(self.project, self.base.project) if self.base else []

    @functools.cached_property
    def lock(self) -> dict[str, Pin]:
        return read_lock(self.project.root, self.project.tree)

    @functools.cached_property
    def resolved(self) -> Resolved:
        return Resolved(self.project.root, self.lock)

    @functools.cached_property
    def image_users(self) -> list[Entry]:
        """Holds the entries, with a variant for each `image` that a scenario or row gives."""
        return self.entries if self.submitting else with_variants(self.project)

    def entries_with_images(self) -> list[Entry]:
        """Lists the entries whose images are checked. A submission leaves out those that run without a container."""
        entries = [entry for entry in self.image_users if entry.image]
        return [entry for entry in entries if not self.submitting or self.project.uses_container(entry)]

    def lines(self, path: str) -> list[str]:
        if path not in self._lines:
            self._lines[path] = decode(self.project.read(path) or b"").split("\n")
        return self._lines[path]

    def whole_file(self, path: str) -> bytes | None:
        """Reads a file for a rule that judges its content, and would find nothing wrong in a part that was cut off."""
        content = self.project.tree.read(path)
        if content and len(content) > MAX_FILE_BYTES and not self.is_base:
            limit = f"{MAX_FILE_BYTES // 2**20} MiB"
            raise UserError(f"{path} is larger than {limit}, the most that is checked. Move its data to another file.")
        return content

    def scripts(self, folder: str, wanted: Callable[[str, str], object], named_only: bool = True) -> list[Script]:
        """Lists the shell scripts below `folder` whose path and text are `wanted`; the others are never parsed."""
        paths = [path for path in self.project.tree.files(folder) if path.endswith(".sh")]
        if named_only and self.only_files:
            paths = [path for path in paths if path in self.only_files]
        self.project.tree.prefetch(paths)
        texts = {path: text for path in paths if wanted(path, text := decode(self.whole_file(path) or b""))}
        for path in texts.keys() - self._scripts.keys():
            from rollcall.checks.shell import Script

            self._scripts[path] = Script(path, texts[path])
        return [self._scripts[path] for path in texts]
