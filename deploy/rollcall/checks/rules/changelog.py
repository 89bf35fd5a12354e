"""Each entry whose meaning changed is named by a new entry of perf-changelog.yaml, which loses none."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fnmatch import filter as matching

from rollcall.checks.causes import key_listing
from rollcall.checks.changes import REMOVED, lost_entries, unrecorded_changes
from rollcall.checks.context import Context
from rollcall.checks.history import Base
from rollcall.config.changelog import RESTORE, ChangelogEntry
from rollcall.config.entry import Entry
from rollcall.config.git import GitTree
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem, listing
from rollcall.config.project import Project
from rollcall.spec.typos import nearest
from rollcall.wording import plural

SEVERITY = BLOCKING
WHY = "The changelog says why results moved, and tells `--changed` what to run."

_ADD = 'Run `rollcall changelog add -m "what and why"`'
_SHOWN = 80  # characters of a description
_LINK = re.compile(r"https?://[^\s/]+/[^\s\d]*\d\S*")


def check(context: Context) -> Iterator[Problem]:
    project, base = context.project.whole, context.base
    if not base:
        return
    document = project.changelog_file.document
    if base.caveat:
        message = f"{base.caveat[0]}, so only uncommitted changes were compared with the changelog."
        yield Problem(Place(document.path), message, base.caveat[1], severity=WARNING)
    if not document.readable:  # the schema rule reports it
        return
    if not document.problems:  # else an entry may only be misread
        yield from _removed_entries(project, base)
    if base.project is None:  # where history starts, nothing has moved yet
        if changes := unrecorded_changes(project, None):
            message = (
                f"the project's first commit has no changelog entry for {listing((c.entry.key for c in changes), 3)}."
            )
            yield Problem(changes[0].entry.place, message, f"{_ADD}.", severity=WARNING)
        return
    yield from _unrecorded(project, base)
    for entry in context.new_changes:
        if isinstance(entry.value, dict):
            yield from _judge(context, entry)


def _unrecorded(project: Project, base: Base) -> Iterator[Problem]:
    """Gives one problem for each cause."""
    causes: dict[tuple[str, str, tuple[str, ...]], list[Entry]] = {}
    reported = set()
    for compared in filter(None, (base, base.earlier)):
        changes = unrecorded_changes(project, compared.project)
        # What a mistyped entry means is known only once the `schema` rule's finding is fixed.
        reported |= project.faulty_keys - compared.project.faulty_keys if changes and compared.project else set()
        for change in (change for change in changes if change.entry.key not in reported):
            reported.add(change.entry.key)
            causes.setdefault((compared.name, change.kind, change.causes), []).append(change.entry)
    path = project.changelog_path
    fix = f"{_ADD}{', and stage what it writes' if isinstance(project.tree, GitTree) else ''}."
    for (since, kind, names), entries in causes.items():
        verb, them = ("were", "them") if entries[1:] else ("was", "it")
        what = f" ({', '.join(names)})" if names else ""
        keys = key_listing(entry.key for entry in entries)
        message = f"{keys} {verb} {kind} since {since}{what}, but no new entry of {path} names {them}."
        if kind == REMOVED:
            yield Problem(Place(path), message, fix, severity=WARNING)
        else:
            yield Problem(entries[0].place, message, fix)


def _removed_entries(project: Project, base: Base) -> Iterator[Problem]:
    """Reports changelog entries that were removed or reworded. Only a removal that names a current entry blocks."""
    document = project.changelog_file.document
    for then, removed, reworded in lost_entries(project, base):
        for old, new in reworded:
            message = f"this entry was rewritten since {then.name}, where it read `{old.text[:_SHOWN]}`."
            fix = "Nothing, if this corrects it. For another change, put it back and add an entry."
            yield Problem(document.key_place(document.value, new.index), message, fix, severity=WARNING)
        if removed:
            count, texts = plural(len(removed), "entry", "entries"), listing((old.text[:_SHOWN] for old in removed), 5)
            is_in_use = any(old.names(entry.key) for old in removed for entry in project.entries)
            message = f"{document.path} has lost {count} since {then.name}: {texts}."
            fix = f"{RESTORE}, which puts back what was removed."
            yield Problem(Place(document.path), message, fix, severity=None if is_in_use else WARNING)


def _judge(context: Context, entry: ChangelogEntry) -> Iterator[Problem]:
    project, value = context.project.whole, entry.value
    document = project.changelog_file.document
    link = value.get("pr-link")
    if isinstance(link, str) and link and not _LINK.fullmatch(link):
        place = document.value_place(value, "pr-link")
        if link.upper() in ("TBD", "TODO") or link.startswith(("https://", "http://")):  # such as .../pull/XXX
            yield Problem(
                place,
                f"`pr-link` is still {link}.",
                "Fill in the pull request's URL once it is open.",
                severity=WARNING,
            )
        else:
            yield Problem(place, f"`pr-link` is `{link}`, not a URL.", "Give the pull request's URL, or `TBD`.", "TBD")
    patterns = value.get("config-keys")
    if not isinstance(patterns, list) or not all(master.document.readable for master in project.masters):
        return
    keys = [known.key for known in project.entries]
    for index, pattern in enumerate(patterns):
        if isinstance(pattern, str) and not matching(keys, pattern) and not matching(_former_keys(context), pattern):
            near = nearest(pattern, keys)
            fix = f"Did you mean `{near}`?" if near else "Correct it, or remove it."
            yield Problem(document.value_place(patterns, index), f"`{pattern}` matches no entry.", fix, near, WARNING)


def _former_keys(context: Context) -> list[str]:
    return [entry.key for entry in context.base.project.entries] if context.base and context.base.project else []
