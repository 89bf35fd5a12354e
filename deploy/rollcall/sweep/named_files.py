"""Finds the files that a reward's code names outright, as in `Path(__file__).with_name("key.json")`."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rollcall.spec.reads import may_be_input

_FILE_NAME = re.compile(r"[^\n\0]{1,255}\.\w{1,12}")
_WRITING_MODE = re.compile(r"[rbt]*[wax+][wax+bt]*")
_WRITERS = re.compile(r"write_(text|bytes|table)|to_(csv|json|parquet|pickle)|touch|unlink|save\w*|\w*FileHandler")
_WRITERS_BY_NAME = ("shelve", "dbm", "sqlite3", "filelock", "basicConfig")


def named_files(root: Path, modules: Mapping[str, Path]) -> set[str]:
    """Returns each file's path from the project's root, or as written where it is outside.

    Code that also writes files may be naming its own log or cache, so the job alone can tell what it reads.
    """
    trees = {name: tree for name, path in modules.items() if (tree := _parsed(path))}
    if any(_writes(node) for tree in trees.values() for node in ast.walk(tree)):
        return set()
    names = {
        os.path.normpath(text if text.startswith("~") else folder / text)
        for module, tree in trees.items()
        for text in _texts(tree)
        for folder in Path(module).parents
    }
    found = {name for name in names if may_be_input(name) and os.path.isfile(root / os.path.expanduser(name))}  # noqa: PTH111, PTH113 (never raise)
    return found - modules.keys()


def _parsed(path: Path) -> ast.Module | None:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # the preflight reports it
        return None


def _texts(tree: ast.Module) -> Iterator[str]:
    """Returns the strings that are opened or look like a file's name, also where `/` or one call joins several."""
    for node in ast.walk(tree):
        parts: list[str] = []
        for part in reversed(node.args if isinstance(node, ast.Call) else _operands(node)):
            if not (isinstance(part, ast.Constant) and isinstance(part.value, str)):
                break
            parts.insert(0, part.value)
        if _FILE_NAME.fullmatch("/".join(parts)):
            yield "/".join(parts)
        if isinstance(node, ast.Call) and _called(node) == "open" and node.args:
            yield from [str(node.args[0].value)] if isinstance(node.args[0], ast.Constant) else []


def _operands(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return [*_operands(node.left), node.right]
    return [node]


def _writes(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.alias) and node.name in _WRITERS_BY_NAME
    name = _called(node)
    if name != "open":
        return name in _WRITERS_BY_NAME or bool(_WRITERS.fullmatch(name))
    words = [*node.args, *(keyword.value for keyword in node.keywords)]
    return any(isinstance(word, ast.Constant) and _WRITING_MODE.fullmatch(str(word.value)) for word in words)


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
