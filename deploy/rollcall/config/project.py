"""Reads a project's master files, runners, policy and changelog, each when it is first needed."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from rollcall.config.constraints import master_problems
from rollcall.config.document import Document
from rollcall.config.entry import Entry, read_entries
from rollcall.config.paths import CHANGELOG, CONFIG_DIRS, further_runners
from rollcall.config.problem import Problem
from rollcall.config.reader import read_document
from rollcall.config.runner import Runner
from rollcall.config.tree import Tree, WorkTree
from rollcall.config.validation import ValuePath, validate
from rollcall.spec import UserError
from rollcall.spec.serving import SCRIPTS
from rollcall.spec.settings import PolicySettings

_MASTER_NAME = re.compile(r"[^.].*-master\.ya?ml")


@dataclass(frozen=True)
class ConfigFile:
    document: Document
    failures: list[tuple[ValuePath, Problem]]

    @property
    def problems(self) -> list[Problem]:
        return self.document.problems + [problem for _, problem in self.failures]

    def sound_items(self, *path: str) -> dict[str, Any]:
        """Returns the items of the mapping at `path` that passed the schema."""
        mapping = self.document.value
        for key in path:
            mapping = mapping.get(key) if isinstance(mapping, dict) else None
        bad = {fault[len(path)] for fault, _ in self.failures if len(fault) > len(path) and fault[: len(path)] == path}
        return {key: value for key, value in mapping.items() if key not in bad} if isinstance(mapping, dict) else {}


class Project:
    def __init__(self, root: Path, tree: Tree, masters: Sequence[str] = ()) -> None:
        """Finds the project's config files.

        Any `masters` are read in place of the master files in its config folders.
        """
        self.root = root
        self.tree = tree
        self._config_paths = [
            path for name in CONFIG_DIRS for path in tree.files(name) if str(PurePosixPath(path).parent) == name
        ]
        self._own_masters = [path for path in self._config_paths if is_master(path)]
        self.master_paths = list(dict.fromkeys(masters)) or self._own_masters
        self._files: dict[str, ConfigFile] = {}

    @functools.cached_property
    def whole(self) -> Project:
        """Gives the project with all its own master files, whichever were asked for: the changelog is about those."""
        if self.master_paths == self._own_masters:
            return self
        project = Project(self.root, self.tree)
        project._files = self._files
        return project

    def read(self, path: str) -> bytes | None:
        """Returns a file's bytes from the tree. The further runners file is in no commit, so it comes from the disk."""
        return (WorkTree(self.root) if path == further_runners() else self.tree).read(path)

    def file(self, path: str, kind: str) -> ConfigFile:
        """Reads and validates a config file, once. A missing file reads as an empty one."""
        if path not in self._files:
            document = read_document(path, self.read(path) or b"")
            self._files[path] = ConfigFile(document, [] if document.value is None else validate(document, kind))
        return self._files[path]

    @property
    def masters(self) -> list[ConfigFile]:
        return [self.file(path, "master") for path in self.master_paths]

    @functools.cached_property
    def runners_files(self) -> list[ConfigFile]:
        """Lists the project's own, and then that of ROLLCALL_RUNNERS. The last to define a name wins."""
        if (further := further_runners()) and self.read(further) is None:
            raise UserError(f"ROLLCALL_RUNNERS names {further}, which does not exist. Correct or unset it.")
        return [self.file(path, "runners") for path in (self._config_path("runners"), further) if path]

    @functools.cached_property
    def named_scripts(self) -> frozenset[str]:
        """Holds the files among which a row looks for its script by InferenceX's naming."""
        return frozenset(self.tree.files(SCRIPTS))

    @functools.cached_property
    def policy_file(self) -> ConfigFile:
        return self.file(self._config_path("policy"), "policy")

    @functools.cached_property
    def changelog_path(self) -> str:
        other = CHANGELOG.replace(".yaml", ".yml")
        return other if self.tree.read(other) is not None and self.tree.read(CHANGELOG) is None else CHANGELOG

    @property
    def changelog_file(self) -> ConfigFile:
        return self.file(self.changelog_path, "changelog")

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return [
            entry
            for master in self.masters
            for entry in read_entries(master.document, [path for path, _ in master.failures])
        ]

    @functools.cached_property
    def runners(self) -> dict[str, Runner]:
        mappings = self._of_runners_files("runners")
        return {name: Runner(name, mapping) for name, mapping in mappings.items()}

    @functools.cached_property
    def labels(self) -> dict[str, list[str]]:
        older = {name: value for name, value in self._of_runners_files().items() if isinstance(value, list)}
        return older | self._of_runners_files("labels")

    @functools.cached_property
    def policy(self) -> PolicySettings:
        return PolicySettings(self.policy_file.sound_items())

    @functools.cached_property
    def gpus_per_node(self) -> dict[str, int]:
        """Maps each runner or label to its GPUs, where known. A label has the hardware of its machines' clusters."""
        known = {name: facts["gpus-per-node"] for name, facts in self._of_runners_files("hardware").items()}
        of_machine = {machine: gpus for name, gpus in known.items() for machine in self.labels.get(name, ())}
        for label, machines in self.labels.items():
            if sizes := [of_machine[machine] for machine in machines if machine in of_machine]:
                known.setdefault(label, max(sizes))
        return known | {name: runner.gpus_per_node for name, runner in self.runners.items()}

    @functools.cached_property
    def problems(self) -> list[Problem]:
        """Lists what keeps the master files and runners.yaml from being expanded into jobs."""
        problems = [problem for file in self.runners_files for problem in file.problems]
        for master in self.masters:
            problems += master.problems
            problems += master_problems([entry for entry in self.entries if entry.document is master.document])
        first: dict[str, Entry] = {}
        for entry in self.entries:
            if (other := first.setdefault(entry.key, entry)) is not entry:
                message = f"duplicate key `{entry.key}`: {other.place.file} has an entry of that name too."
                problems.append(Problem(entry.place, message, f"Remove or rename this one, or that at {other.place}."))
        return problems

    @property
    def faulty_keys(self) -> set[str]:
        """Names the entries that have failed the schema."""
        return {path[0] for master in self.masters for path, _ in master.failures if path}

    def uses_container(self, entry: Entry) -> bool:
        """Says whether an entry's jobs run in a container, as those of an undefined runner are assumed to."""
        runner = self.runners.get(entry.runner)
        return runner is None or runner.uses_container

    def _of_runners_files(self, *path: str) -> dict[str, Any]:
        return {name: value for file in self.runners_files for name, value in file.sound_items(*path).items()}

    def _config_path(self, stem: str) -> str:
        names = (f"{stem}.yaml", f"{stem}.yml")
        found = (path for path in self._config_paths if PurePosixPath(path).name in names)
        return next(found, f"{CONFIG_DIRS[0]}/{names[0]}")


def is_master(path: str) -> bool:
    return bool(_MASTER_NAME.fullmatch(PurePosixPath(path).name))


def load_project(root: Path, masters: Sequence[str] = ()) -> Project:
    """Loads a project, and raises only if it has no master file. Faults inside the files are in its `problems`."""
    project = Project(root, WorkTree(root), masters)
    if not project.master_paths:
        raise UserError(
            f"{root} has no configs/*-master.yaml. Name the project with `-C DIR`, or start one with `rollcall init`."
        )
    return project
