"""Hashes the code that a job runs: the kit's, the overlay's lock and the reward's."""

from __future__ import annotations

import hashlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from rollcall.config.paths import kit_dir


def kit_files() -> dict[str, Path]:
    """Finds the code that runs inside a job, by its path on PYTHONPATH. None of it is imported here."""
    own = Path(__file__).parent.parent
    files = {"rollcall/__init__.py": own / "__init__.py"}
    folders = [("rollcall/spec", str(own / "spec")), ("rollcall/fit", str(own / "fit"))]
    for package in ("rollcall_runner", "rollcall_kernels"):
        if found := importlib.util.find_spec(package):
            folders += [(package, folder) for folder in found.submodule_search_locations or ()]
    for prefix, folder in folders:
        for parent, _, names in os.walk(folder):  # several times as fast as pathlib, which `plan` would feel
            path, below = Path(parent), prefix + parent.removeprefix(folder)
            files |= {f"{below}/{name}": path / name for name in sorted(names) if name.endswith(".py")}
    return files


def overlay_files(root: Path) -> dict[str, Path]:
    """Finds the lock of the packages that are added to a job's image. A project's own wins over the kit's."""
    return {path.name: path for folder in (kit_dir(), root) for path in (folder / "images").glob("overlay*.txt")}


def reward_files(root: Path, reward: str) -> dict[str, Path]:
    """Finds the module of a `module:function` reward, and every module of the project that it imports."""
    files: dict[str, Path] = {}
    waiting = [reward.partition(":")[0]] if ":" in reward else []
    while waiting:
        parts = waiting.pop().split(".")
        for length in range(1, len(parts) + 1):
            stem = "/".join(parts[:length])
            for name in (f"{stem}.py", f"{stem}/__init__.py"):
                if stem and name not in files and (root / name).is_file():
                    files[name] = root / name
                    waiting += _imports(root / name, package=name.split("/")[:-1])
    return files


def hash_files(files: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        with path.open("rb", buffering=0) as file:
            content = file.readall()
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()


def _imports(path: Path, package: list[str]) -> Iterator[str]:
    import ast

    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # the preflight reports it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else []
            module = [*parents, node.module] if node.module else parents
            yield from (".".join([*module, alias.name]) for alias in node.names)
