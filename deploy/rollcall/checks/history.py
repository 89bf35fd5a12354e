"""Finds the base: the earlier state of the project that the present one is compared with."""

from __future__ import annotations

import dataclasses
import functools
import os
from dataclasses import dataclass

from rollcall.config.git import Git, GitTree
from rollcall.config.paths import IMAGE_LOCK
from rollcall.config.project import Project
from rollcall.registry.lock import moved_pins
from rollcall.registry.resolved import last_submitted_commit
from rollcall.spec import UserError

_DEEPEN = "Run `git fetch --unshallow`; in GitHub Actions, check out with `fetch-depth: 0`."


@dataclass(frozen=True)
class Base:
    project: Project | None  # None before the project's first commit
    name: str  # for messages, such as "HEAD"
    commit: str = ""
    # Uncommitted edits are compared with HEAD, which must not hide a commit before them that skipped the hook.
    earlier: Base | None = None
    head: Base | None = None  # on the default branch, whose committed changelog entries are history at once
    caveat: tuple[str, str] | None = None  # why this is not the base that was wanted, and the fix
    default_branch_head: str | None = None  # HEAD, where that is on the default branch


def base_at(git: Git, project: Project, reference: str) -> Base:
    """Returns the commit at which HEAD left `reference`, which is the base that a pull request has."""
    commit = git.commit(reference)
    if not commit:
        if reference == "HEAD":
            return Base(None, "the first commit")
        fix = _DEEPEN if git.shallow else "Check the name, or run `git fetch`."
        raise UserError(f"--base {reference}: git knows no such commit. {fix}")
    fork = commit if commit == git.head else git.ask("merge-base", commit, "HEAD")
    return Base(_project_at(git, project, fork or commit), reference, fork or commit)


def default_base(git: Git, project: Project) -> Base:
    if not git.head:
        return Base(None, "the first commit")
    branch = git.ask("symbolic-ref", "--quiet", "HEAD").removeprefix("refs/heads/")
    default, references = _default_branch(git, project, branch)
    if branch != default:
        if not (fork := _fork(git, references)):
            fix = _DEEPEN if git.shallow else "Fetch it, or set `default-branch` in policy.yaml."
            caveat = f"this clone has no history in common with `{default}`", fix
            return Base(_project_at(git, project, git.head), "HEAD", git.head, caveat=caveat)
        if branch or fork != git.head:  # else a detached checkout of the default branch, as CI makes
            return Base(_project_at(git, project, fork), f"the merge base with {default}", fork)
    return _on_default_branch(git, project, last_submitted_commit(project.root))


def _fork(git: Git, references: list[str]) -> str:
    """Returns the commit at which HEAD left these branches. Of a local and a remote branch, the later fork wins."""
    fork = git.ask("merge-base", "HEAD", *references) if references else ""
    if fork and git.is_merging:  # the base is that of the commit which will end the merge
        merged = git.ask("merge-base", "MERGE_HEAD", *references)
        return merged if git.ask("merge-base", fork, merged) == fork else fork
    return fork


def _on_default_branch(git: Git, project: Project, last_submitted: str | None) -> Base:
    @functools.cache
    def at(commit: str) -> Project | None:
        return _project_at(git, project, commit) if commit else None

    head = Base(at(git.head), "HEAD", git.head, default_branch_head=git.head)

    def base(commit: str, name: str) -> Base:
        return Base(at(commit), name, commit, head=head, default_branch_head=git.head)

    def is_relocked(then: Project | None, now: Project | None) -> bool:
        return bool(then and now and moved_pins(project.root, then.tree, now.tree))

    # After an amend or a rebase that commit is no ancestor, but it is still what was last checked and submitted.
    if last_submitted and (last_submitted == git.head or git.commit(last_submitted)):
        return base(last_submitted, f"the last submission ({last_submitted[:7]})")
    masters = project.whole.master_paths
    found = git.last_change([*masters, IMAGE_LOCK]) if masters else []
    if found[1:] and project.tree.read(IMAGE_LOCK) and not is_relocked(at(found[1]), at(found[0])):
        found = git.last_change(masters)
    if len(found) == 1 and git.shallow:
        return dataclasses.replace(head, caveat=("this clone is too shallow to show the last change", _DEEPEN))
    before = base(found[1], f"commit {found[1][:7]}") if len(found) > 1 else base("", "the first commit")
    is_edited = head.project and any(head.project.tree.read(path) != project.tree.read(path) for path in masters)
    if is_edited or is_relocked(head.project, project):
        return dataclasses.replace(head, earlier=before if before.project else None)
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
    """Reads the project as it was at a commit, or returns None if the commit is older than the project."""
    # With the master files of that time, so that an entry is found again after its file was renamed or split.
    then = Project(project.root, GitTree(git, commit))
    then.tree.prefetch([*then.master_paths, project.changelog_path, IMAGE_LOCK])
    return then if then.master_paths else None
