"""Finds the base: the earlier state of the project that the present one is compared with."""

from __future__ import annotations

import os
from dataclasses import dataclass

from rollcall.config.git import Git, GitTree
from rollcall.config.project import Project
from rollcall.spec import UserError

_DEEPEN = "Run `git fetch --unshallow`; in GitHub Actions, check out with `fetch-depth: 0`."


@dataclass(frozen=True)
class Base:
    project: Project | None  # None before the project's first commit
    name: str  # for messages, such as "HEAD"
    # Uncommitted edits are compared with HEAD, which must not hide a commit before them that skipped the hook.
    earlier: Base | None = None
    caveat: tuple[str, str] | None = None  # why this is not the base that was wanted, and the fix
    default_branch_head: str | None = None  # HEAD, where that is on the default branch


def base_at(git: Git, project: Project, reference: str) -> Base:
    """Compare with the point where HEAD left `reference`, as a pull request does."""
    commit = git.commit(reference)
    if not commit:
        if reference == "HEAD":
            return Base(None, "the first commit")
        fix = _DEEPEN if git.shallow else "Check the name, or run `git fetch`."
        raise UserError(f"--base {reference}: git knows no such commit. {fix}")
    fork = commit if commit == git.head else git.ask("merge-base", commit, "HEAD")
    return Base(_project_at(git, project, fork or commit), reference)


def default_base(git: Git, project: Project, last_submitted: str | None) -> Base:
    if not git.head:
        return Base(None, "the first commit")
    branch = git.ask("symbolic-ref", "--quiet", "--short", "HEAD")
    default, references = _default_branch(git, project, branch)
    if branch != default:
        # Of the local branch and the remote's, the one that is further on gives the later fork.
        fork = git.ask("merge-base", "HEAD", *references) if references else ""
        if not fork:
            fix = _DEEPEN if git.shallow else "Fetch it, or set `default-branch` in policy.yaml."
            caveat = f"this clone has no history in common with `{default}`", fix
            return Base(_project_at(git, project, git.head), "HEAD", caveat=caveat)
        if branch or fork != git.head:  # else a detached checkout of the default branch, as CI makes
            return Base(_project_at(git, project, fork), f"the merge base with {default}")
    return _on_default_branch(git, project, last_submitted)


def _on_default_branch(git: Git, project: Project, last_submitted: str | None) -> Base:
    def base(commit: str, name: str, earlier: Base | None = None, caveat: tuple[str, str] | None = None) -> Base:
        return Base(_project_at(git, project, commit) if commit else None, name, earlier, caveat, git.head)

    # After an amend or a rebase that commit is no ancestor, but it is still what was last checked and submitted.
    if last_submitted and git.commit(last_submitted):
        return base(last_submitted, f"the last submission ({last_submitted[:7]})")
    masters = project.whole.master_paths
    found = git.ask("log", "-1", "--first-parent", "--format=%H %P", "--", *masters).split() if masters else []
    if len(found) == 1 and git.shallow:
        return base(git.head, "HEAD", caveat=("this clone is too shallow to show the last change", _DEEPEN))
    before = base(found[1], f"commit {found[1][:7]}") if len(found) > 1 else base("", "the first commit")
    head = base(git.head, "HEAD", earlier=before if before.project else None)
    if head.project and any(head.project.tree.read(path) != project.tree.read(path) for path in masters):
        return head
    return before


def _default_branch(git: Git, project: Project, current: str) -> tuple[str, list[str]]:
    """Returns the default branch's name, and the references to it that this clone has."""
    listing = git.ask("for-each-ref", "--format=%(refname) %(symref)", "refs/heads", "refs/remotes/origin")
    targets = dict(line.split(" ", 1) for line in listing.splitlines())

    def references(name: str) -> list[str]:
        return [ref for ref in (f"refs/heads/{name}", f"refs/remotes/origin/{name}") if ref in targets]

    remote = targets.get("refs/remotes/origin/HEAD", "").removeprefix("refs/remotes/origin/")
    stated = project.policy.default_branch or os.environ.get("CI_DEFAULT_BRANCH") or remote
    name = stated or next(filter(references, ("main", "master")), current or "main")
    return name, references(name)


def _project_at(git: Git, project: Project, commit: str) -> Project | None:
    """Returns None where the commit is older than the project."""
    # With the master files of that time, so that an entry is found again after its file was renamed or split.
    then = Project(project.root, GitTree(git, commit))
    then.tree.prefetch([*then.master_paths, project.changelog_path])
    return then if then.master_paths else None
