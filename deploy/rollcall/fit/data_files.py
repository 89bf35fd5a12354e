"""Finds the files that a data path stands for, or that it is a Hub name, alike on the login node and in the job."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from rollcall.spec.fingerprints import file_hash, hash_of_json
from rollcall.spec.typos import nearest

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".arrow")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_UNREAD_SUFFIXES = (".txt", ".xlsx", ".xls", ".zip", ".yaml")
_WILDCARD = re.compile(r"[*?\[]")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # `datasets` writes these


class Shards(NamedTuple):
    """The data files of a folder, or those that a glob matches."""

    folder: Path
    pattern: str  # below the folder; empty for all of it
    names: list[str]  # from the folder, sorted

    def fingerprint(self) -> str | None:
        return hash_of_json({name: file_hash(self.folder / name) for name in self.names}) if self.names else None


def names_a_file(path: str) -> bool:
    """This goes by spelling alone. A path that exists is no Hub name either."""
    has_suffix = path.lower().endswith(TABLE_SUFFIXES + COMPRESSIONS + _UNREAD_SUFFIXES)
    return has_suffix or path.startswith(("/", ".", "~")) or path.endswith("/") or bool(_WILDCARD.search(path))


def table_suffix(path: Path) -> str | None:
    """Returns the suffix that says how to read a file, such as `.jsonl` of `a.jsonl.gz`, or None for no table."""
    is_compressed = path.suffix.lower() in COMPRESSIONS
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    return suffix if suffix in (TEXT_SUFFIXES if is_compressed else TABLE_SUFFIXES) else None


def shards_of(path: Path) -> Shards | None:
    """Returns None unless the path is a folder or a glob. A name that exists is taken as it is spelt."""
    folder = next((each for each in (path, *path.parents) if os.path.isdir(each)), None)  # noqa: PTH112 (never raises)
    if folder is None or os.path.isfile(path):  # noqa: PTH113
        return None
    pattern = "" if folder == path else path.relative_to(folder).as_posix()
    if pattern and not _WILDCARD.search(pattern):
        return None
    names = set()
    for match in glob.glob(pattern, root_dir=folder, recursive=True) if pattern else ["."]:  # noqa: PTH207
        names.update(_tables_in(folder / match, ()) if (folder / match).is_dir() else [folder / match])
    return Shards(folder, pattern, sorted(each.relative_to(folder).as_posix() for each in names if _is_table(each)))


def data_files(path: Path) -> list[Path]:
    """Returns all files that a job may read for this path: none for a Hub name."""
    if shards := shards_of(path):
        return [shards.folder / name for name in shards.names]
    return [path] if os.path.isfile(path) else []  # noqa: PTH113 (never raises)


def meant_file(absent: Path) -> str | None:
    """Finds the file beside `absent` that it is a typo for. What may be a Hub name can only lack a suffix."""
    try:
        beside = sorted(path.name for path in absent.parent.iterdir() if table_suffix(path))
    except (OSError, ValueError):
        return None
    if names_a_file(absent.name):
        return nearest(absent.name, beside)
    return next((name for name in beside if absent.name in (Path(name).stem, Path(Path(name).stem).stem)), None)


def _tables_in(folder: Path, above: tuple[Path, ...]) -> list[Path]:
    if (real := folder.resolve()) in above:  # a link leads back up
        return []
    # `save_to_disk` lists what it wrote. It leaves the files of an earlier save, and `map` adds caches beside them.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return [folder / each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "_"))]
    return [file for entry in entries for file in (_tables_in(entry, (*above, real)) if entry.is_dir() else [entry])]


def _is_table(file: Path) -> bool:
    return bool(table_suffix(file)) and file.name not in _METADATA


def fix_for_variable(path: str) -> str | None:
    """Launch scripts have paths such as `$HOME/data`, and no shell reads ours."""
    if not (found := re.match(r"\$\{?(\w+)\}?", path)):
        return None
    written = f"`~{path[found.end() :]}`" if found[1] == "HOME" else f"the value of `{found[1]}` in its place"
    return f"Variables are not expanded. Write {written}."
