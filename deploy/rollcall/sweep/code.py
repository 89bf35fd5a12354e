"""The code that a job runs: the kit's, the overlay's lock and the reward's."""

from __future__ import annotations

import hashlib
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path

from rollcall.config.paths import kit_dir


def kit_files() -> dict[str, Path]:
    """The code that runs inside a job, by its path on PYTHONPATH. None of it is imported here."""
    own = Path(__file__).parent.parent
    shared = [own / "__init__.py", *sorted([*own.glob("spec/*.py"), *own.glob("fit/*.py")])]
    files = {path.relative_to(own.parent).as_posix(): path for path in shared}
    for package in ("rollcall_runner", "rollcall_kernels"):
        found = importlib.util.find_spec(package)
        for folder in map(Path, found.submodule_search_locations or ()) if found else ():
            files |= {path.relative_to(folder.parent).as_posix(): path for path in sorted(folder.rglob("*.py"))}
    return files


def overlay_files(root: Path) -> dict[str, Path]:
    """The lock of the packages that are added to a job's image. A project's own wins over the kit's."""
    return {path.name: path for folder in (kit_dir(), root) for path in (folder / "images").glob("overlay*.txt")}


def reward_files(root: Path, reward: str) -> dict[str, Path]:
    """The module of a `module:function` reward, and every module of the project that it imports."""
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
        digest.update(f"{name}\0{path.stat().st_size}\0".encode())
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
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
