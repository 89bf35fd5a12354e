"""Writes a working project, and the schemas for editors."""

from __future__ import annotations

import json
import shlex
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rollcall.api.changelog import ATTRIBUTES, union_attribute
from rollcall.config.changelog_edit import with_entry
from rollcall.config.editor_schema import editor_schema
from rollcall.config.paths import CHANGELOG, CONFIG_DIRS, kit_dir
from rollcall.config.project import Project
from rollcall.config.schema import FILE_KINDS
from rollcall.config.tree import WorkTree
from rollcall.spec import UserError, write_atomically

EXAMPLES = ("math", "code", "warehouse")
_EXAMPLE_FILES = ("*.*", "configs/*-master.yaml", "data/*")
_STARTER_FILES = (
    *("configs/*-master.yaml", "configs/data/demo.jsonl", "examples/olympiad.py"),
    *(f"examples/warehouse/{name}" for name in ("make_data.py", "template.jinja", "t*.jsonl", "tools.py")),
)
_CHANGELOG_HEADER = b"""\
# yaml-language-server: $schema=configs/schemas/changelog.json
# What changed in the master configs, oldest first. `rollcall changelog add` appends an entry.
"""
_NEEDED = {".gitignore": "runs", ".pre-commit-config.yaml": "rollcall", ATTRIBUTES: "perf-changelog"}
_PRE_COMMIT_CONFIG = """\
repos:
- repo: local
  hooks:
  - id: rollcall-check
    name: rollcall check
    # git may run outside the environment that has Rollcall, so its folder is searched after PATH.
    entry: {entry}
    language: system
    pass_filenames: false
    always_run: true
    verbose: true  # show warnings too
"""


@dataclass(frozen=True)
class Started:
    is_new: bool  # whether the folder had no master file
    files: dict[str, bool]  # whether each was written, and not kept as it was
    schemas: Path
    additions: dict[str, str]  # the text that the user must add to each kept file


def write_project(root: Path, example: str | None = None) -> Started:
    """Overwrites none of the user's files. A project that has master files keeps its entries, runners and history."""
    project = Project(root, WorkTree(root))
    is_new, written = not project.master_paths, {}
    files = dict(_entries(project, example)) if is_new or example else {}
    files |= _tooling(project.changelog_path)
    for name, content in files.items():
        path = root / name
        written[name] = not path.exists()
        if written[name]:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if path.suffix == ".sh":
                path.chmod(0o755)
    additions = {
        name: files[name].decode()
        for name, needed in _NEEDED.items()
        if needed not in (root / name).read_text(errors="replace")
    }
    return Started(is_new, written, write_schemas(root), additions)


def write_schemas(root: Path) -> Path:
    folder = next((root / name for name in CONFIG_DIRS if (root / name).is_dir()), root / CONFIG_DIRS[0]) / "schemas"
    folder.mkdir(parents=True, exist_ok=True)
    for kind in FILE_KINDS:
        write_atomically(folder / f"{kind}.json", json.dumps(editor_schema(kind), ensure_ascii=False) + "\n")
    return folder


def _entries(project: Project, example: str | None) -> Iterator[tuple[str, bytes]]:
    """Yields the master files, with what they name and their changelog."""
    source = kit_dir() / "examples" / example if example else kit_dir()
    files = dict(_read(source, *(_EXAMPLE_FILES if example else _STARTER_FILES)))
    if example:
        _refuse_to_mix(project, example, files)
    yield from files.items()
    yield from _read(kit_dir(), "configs/runners.yaml", "configs/policy.yaml")
    keys = [entry.key for entry in Project(source, WorkTree(source)).entries]
    changelog = with_entry(CHANGELOG, _CHANGELOG_HEADER, keys, ["Start from Rollcall's example entries"], "TBD", "init")
    yield CHANGELOG, changelog.replace(b"TBD", b"TBD  # rollcall: allow changelog -- written by `rollcall init`")


def _refuse_to_mix(project: Project, example: str, files: dict[str, bytes]) -> None:
    """Refuses to write an example among other files, since it would train on the user's file of the same name."""
    present = [name for name in files if name != "README.md" and (project.root / name).is_file()]
    others = [name for name in present if (project.root / name).read_bytes() != files[name]]
    if others := [name for name in project.master_paths if name not in files] + others:
        raise UserError(
            f"{project.root / others[0]} is in the way: an example is a project of its own. Give it a new folder, as "
            f"in `rollcall init --example {example} ../{example}-example`. Nothing was written."
        )


def _read(folder: Path, *patterns: str) -> Iterator[tuple[str, bytes]]:
    for path in (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()):
        yield path.relative_to(folder).as_posix(), path.read_bytes()


def _tooling(changelog_path: str) -> Iterator[tuple[str, bytes]]:
    yield from _read(kit_dir(), "runners/launch_*.sh")
    yield ".pre-commit-config.yaml", _PRE_COMMIT_CONFIG.format(entry=_hook_entry()).encode()
    yield ".gitignore", b"/runs/\n"
    yield ATTRIBUTES, union_attribute(changelog_path)


def _hook_entry() -> str:
    program = Path(sys.argv[0])
    folder = program.absolute().parent if program.name == "rollcall" else sysconfig.get_path("scripts")
    command = f"sh -c 'PATH=$PATH:$0; exec rollcall check' {shlex.quote(str(folder))}"
    return json.dumps(command, ensure_ascii=False)
