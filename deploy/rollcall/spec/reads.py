"""Records the files that a job's reward or environment has opened: logs/reads-RANK.jsonl.

A name is relative to the project, or absolute for a file outside it. One that ends in `/` is a folder that was listed.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from rollcall.spec import RunFolder, UserError
from rollcall.spec.fingerprints import file_hash, hash_of_json
from rollcall.spec.shapes import check_shape, newer_format, parse_stored

READS_VERSION = 1
_CREDENTIAL = re.compile(r"(^|[\W_])(token|secrets?|credentials?|passw(or)?d|api.?keys?)(\W|$)|\.(pem|key|env)$", re.I)


def may_be_input(name: str) -> bool:
    """Says whether a file that the user's code reads may count as an input. Hidden files and credentials never do."""
    path = Path(name)
    hidden = any(part.startswith((".", "__pycache__")) and part != ".." for part in path.parts)
    return not hidden and (path.suffix == ".py" or not _CREDENTIAL.search(path.name))


def content_of(project: Path, name: str) -> str | None:
    """Hashes a file or a folder's listing. One that is gone or unreadable gives None, and outdates no result."""
    path = project / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises for an unknown user)
    try:
        if name.endswith("/"):
            return hash_of_json(sorted(each.name for each in path.iterdir() if may_be_input(each.name)))
        return file_hash(path) if path.is_file() else None
    except OSError:
        return None


def note(folder: RunFolder, rank: int, name: str, content: str | None) -> None:
    """Logs that a rank read a file with this hash.

    A `content` of None means that the job writes it, so it is no input.
    """
    with (folder.logs / f"reads-{rank}.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps({"version": READS_VERSION, "name": name, "sha256": content}) + "\n")


def noted_reads(folder: RunFolder) -> set[tuple[str, str]]:
    """Returns each name with its content's hash."""
    rows = set()
    for path in folder.logs.glob("reads-*.jsonl"):
        for line in path.read_bytes().splitlines():
            try:
                check_shape(row := parse_stored(line), {"version": int})
                if row["version"] > READS_VERSION:
                    raise UserError(newer_format(path))
                check_shape(row, {"name": str, "sha256": str | None})
            except ValueError:  # a killed job leaves half a line
                continue
            rows.add((row["name"], row["sha256"]))
    outputs = {each for name, content in rows if not content for each in (name, f"{Path(name).parent}/")}
    return {(name, content) for name, content in rows if name not in outputs}
