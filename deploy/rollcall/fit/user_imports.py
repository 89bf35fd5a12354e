"""Finds the libraries that the user's modules are sure to import, from their source."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rollcall.fit.user_modules import Mistake, Read, parse_module


class Import(NamedTuple):
    path: Path
    line: int
    module: str  # without its submodules


def outside_imports(name: str, project: Path, read: Read, is_folder: Callable[[Path], bool]) -> Iterator[Import]:
    """Yields the imports at the top of the module of `module:name`, and of the project's modules that those name.

    One in a function or below `try` or `if` may never run, and is left out.
    """
    waiting, seen = [name.partition(":")[0]], set[str]()
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        waiting += filter(None, [module.rpartition(".")[0]])
        try:
            path, tree = parse_module("", module, project, read)
        except Mistake:  # a name within a module, or a fault that the check of the module tells
            continue
        if any(isinstance(node, ast.Attribute) and _is_search_path(node) for node in ast.walk(tree)):
            return  # it looks in places of its own
        for line, imported in _imports(tree, list(path.relative_to(project).parts[:-1])):
            top = imported.partition(".")[0]
            if read(project / f"{top}.py") is not None or is_folder(project / top):
                waiting.append(imported)
            else:
                yield Import(path, line, top)


def _is_search_path(node: ast.Attribute) -> bool:
    return node.attr == "path" and isinstance(node.value, ast.Name) and node.value.id == "sys"


def _imports(tree: ast.Module, package: list[str]) -> Iterator[tuple[int, str]]:
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            parents = package[: len(package) - node.level + 1] if node.level else []
            start = [*parents, node.module] if node.module else parents
            yield from ((node.lineno, ".".join([*start, alias.name])) for alias in node.names)
