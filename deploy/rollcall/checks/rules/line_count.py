"""Reports how a watched file grew."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from rollcall.checks.context import Context
from rollcall.config.problem import INFO, Place, Problem
from rollcall.config.tree import MAX_FILE_BYTES

SEVERITY = INFO
WHY = "The policy watches this file, so that it does not grow unnoticed."


def check(context: Context) -> Iterator[Problem]:
    tree, base = context.project.tree, context.base
    if not base or not base.project:
        return
    for pattern in context.project.policy.watched_files:
        fixed, *wild = re.split(r"[*?\[]", pattern)
        folder = fixed.rpartition("/")[0]
        found = {*tree.files(folder), *base.project.tree.files(folder)} if wild else {pattern}
        for path in sorted(path for path in found if fnmatchcase(path, pattern)):
            contents = [files.read(path) or b"" for files in (tree, base.project.tree)]
            now, before = (content.splitlines() for content in contents)
            if max(map(len, contents)) > MAX_FILE_BYTES:
                message = f"{path} is or was larger than {MAX_FILE_BYTES // 2**20} MiB, so its lines are not counted."
                yield Problem(Place(path), message, "Split it, or take it off `watched-files`.")
            elif now != before:
                message = (
                    f"{path} has {len(now)} lines, and had {len(before)} at {base.name} ({len(now) - len(before):+})."
                )
                yield Problem(Place(path), message, "Nothing, if the change is worth its lines.")
