"""Does the work of `rollcall check`: it picks the files and the base, and runs the rules."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollcall.checks.causes import by_cause
from rollcall.checks.context import Context
from rollcall.checks.engine import new_since, run_rules
from rollcall.checks.finding import Finding
from rollcall.checks.history import Base, base_at, default_base
from rollcall.config.git import Git, GitTree
from rollcall.config.paths import CHANGELOG, find_root
from rollcall.config.problem import BLOCKING, WARNING
from rollcall.config.project import Project, is_master, load_project
from rollcall.config.tree import Tree, WorkTree
from rollcall.spec import UserError

_OTHER_CONFIGS = ("runners", "policy", Path(CHANGELOG).stem)
_IN_A_COMMIT = "GIT_INDEX_FILE"  # git sets it for the hooks of a commit
_PUSHED_FROM = "PRE_COMMIT_FROM_REF"


@dataclass(frozen=True)
class Review:
    context: Context
    findings: list[Finding]
    older: int  # findings left out because `since` has them too
    since: str


def review(
    root: Path, rules: Sequence[str], files: Sequence[str], base: str | None, *, offline: bool, strict: bool
) -> Review:
    """Runs the rules and returns the findings that are new since `base`.

    Without `base` it returns all findings, or in a git hook those that HEAD lacks.
    """
    context, git = open_context(root, files, base)
    context.offline = offline
    found = run_rules(context, rules)
    if files:  # the changelog is part of every change, wherever the finding points
        found = [finding for finding in found if finding.place.file in files or finding.rule == "changelog"]
    since = _reported_since(context, git, base) if git and found else None
    new = new_since(since.project, context, found) if since and since.project else found
    if strict:
        new = [dataclasses.replace(f, severity=BLOCKING) if f.severity == WARNING else f for f in new]
    return Review(context, by_cause(context.project, new), len(found) - len(new), since.name if since else "")


def open_context(root: Path, files: Sequence[str] = (), base: str | None = None) -> tuple[Context, Git | None]:
    """Opens the project for the rules, with its base.

    A hook has the same base as the command, so that the two agree on what the changelog lacks.
    """
    git = Git.find(root)
    if base and not git:
        raise UserError(f"--base {base}: the project is not in a git repository.")
    tree: Tree = GitTree(git) if git and os.environ.get(_IN_A_COMMIT) else WorkTree(root)
    base = base or os.environ.get(_PUSHED_FROM)
    named = [path for path in files if path.endswith((".yaml", ".yml")) and Path(path).stem not in _OTHER_CONFIGS]
    own = Project(root, tree).master_paths
    # A file from elsewhere, such as a retired one, may repeat the keys of the project's own.
    masters = own if set(named) <= set(own) else named
    if not masters and not files:
        load_project(root)  # raises, unless the master files are merely not staged yet
    project = Project(root, tree, masters)
    context = Context(project, only_files=files)
    if git:
        context.base = base_at(git, project, base) if base else default_base(git, project)
    return context, git


def roots_to_review(root: Path) -> list[Path]:
    """Lists the projects to check. A git hook starts at the repository's top, so it looks in the folders below too."""
    if not _in_a_hook() or Project(root, WorkTree(root)).master_paths or not (git := Git.find(root)):
        return [root]
    paths = git.ask("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    found = {find_root((root / path).parent) for path in paths if is_master(path)}
    return sorted(folder for folder in found if Project(folder, WorkTree(folder)).master_paths) or [root]


def _in_a_hook() -> bool:
    return any(map(os.environ.get, (_IN_A_COMMIT, "PRE_COMMIT")))


def _reported_since(context: Context, git: Git, base: str | None) -> Base | None:
    if base or os.environ.get(_PUSHED_FROM):
        return context.base
    return base_at(git, context.project, "HEAD") if _in_a_hook() else None
