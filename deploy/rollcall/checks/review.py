"""What `rollcall check` does: picks the files and the base, and runs the rules."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollcall.checks.context import Context
from rollcall.checks.engine import new_since_base, run_rules
from rollcall.checks.finding import Finding
from rollcall.config.git import Git, GitTree
from rollcall.config.history import base_at, default_base
from rollcall.config.paths import CHANGELOG
from rollcall.config.problem import BLOCKING, WARNING
from rollcall.config.project import Project, load_project
from rollcall.config.tree import Tree, WorkTree
from rollcall.registry.resolved import last_submitted_commit
from rollcall.spec import UserError

_OTHER_CONFIGS = ("runners", "policy", Path(CHANGELOG).stem)


@dataclass(frozen=True)
class Review:
    context: Context
    findings: list[Finding]
    older: int  # findings left out because the base has them too


def review(
    root: Path, rules: Sequence[str], files: Sequence[str], base: str | None, *, offline: bool, strict: bool
) -> Review:
    """Without `base`, every finding is reported; in a hook the base is HEAD."""
    context, since = open_context(root, files, base)
    context.offline = offline
    found = run_rules(context, rules)
    if files:  # the changelog is part of every change, wherever the finding points
        found = [finding for finding in found if finding.place.file in files or finding.rule == "changelog"]
    new = new_since_base(context, found) if since and found else found
    if strict:
        new = [dataclasses.replace(f, severity=BLOCKING) if f.severity == WARNING else f for f in new]
    return Review(context, new, len(found) - len(new))


def open_context(root: Path, files: Sequence[str] = (), base: str | None = None) -> tuple[Context, bool]:
    """Returns the project with its base, and whether that base was asked for, by name or by being in a hook."""
    git = Git.find(root)
    if base and not git:
        raise UserError(f"--base {base}: the project is not in a git repository.")
    tree: Tree = WorkTree(root)
    if git and os.environ.get("GIT_INDEX_FILE"):  # git sets it for the hooks of a commit
        tree, base = GitTree(git), base or "HEAD"
    elif git and os.environ.get("PRE_COMMIT"):  # `pre-commit run`
        base = base or os.environ.get("PRE_COMMIT_FROM_REF") or "HEAD"
    named = [path for path in files if path.endswith((".yaml", ".yml")) and Path(path).stem not in _OTHER_CONFIGS]
    own = Project(root, tree).master_paths
    # A file from elsewhere, such as a retired one, may repeat the keys of the project's own.
    masters = own if set(named) <= set(own) else named
    if not masters and not files:
        load_project(root)  # raises, unless the master files are merely not staged yet
    project = Project(root, tree, masters)
    context = Context(project, only_files=files)
    if git:
        context.base = base_at(git, project, base) if base else default_base(git, project, last_submitted_commit(root))
    return context, base is not None
