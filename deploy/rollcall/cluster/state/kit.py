"""Finds Rollcall's own code, launchers and overlay lock, in a wheel, a source tree or a snapshot."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from rollcall.config.paths import kit_dir
from rollcall.config.runner import Runner
from rollcall.spec import UserError

_PACKAGE = Path(__file__).resolve().parents[2]
_SOURCE_FOLDERS = {"rollcall_runner": "runners", "rollcall_kernels": "kernels"}


def packages() -> dict[str, Path]:
    found = {"rollcall": _PACKAGE}
    for name, folder in _SOURCE_FOLDERS.items():
        spec = importlib.util.find_spec(name)
        found[name] = Path(spec.origin).parent if spec and spec.origin else _PACKAGE.parents[1] / folder / name
    return found


def kit_file(project: Path, name: str) -> Path:
    """Returns the project's own copy of a file, or else the one that came with Rollcall."""
    for root in (project, kit_dir()):
        if (root / name).is_file():
            return root / name
    raise UserError(f"{project / name} does not exist, and Rollcall has no copy of it. Reinstall Rollcall.")


def overlay_lock(project: Path, name: str) -> Path:
    return kit_file(project, f"images/{name}")


def launcher_script(project: Path, runner: Runner) -> Path:
    if not runner.launcher.endswith(".sh"):
        return kit_file(project, f"runners/launch_{runner.launcher}.sh")
    return _own_script(project, runner, "launcher", runner.launcher)


def setup_script(project: Path, runner: Runner) -> Path | None:
    return _own_script(project, runner, "setup", runner.setup) if runner.setup else None


def sweep_end_script(project: Path, runner: Runner) -> Path | None:
    return _own_script(project, runner, "on-sweep-end", runner.on_sweep_end) if runner.on_sweep_end else None


def _own_script(project: Path, runner: Runner, key: str, name: str) -> Path:
    script = project / Path(name).expanduser()
    if not script.is_file():
        raise UserError(f"runner {runner.name}: its {key} {script} does not exist. Correct `{key}`.")
    if b"\r\n" in script.read_bytes():
        raise UserError(f"{script} has Windows line ends, which bash takes for parts of words. Save it with LF.")
    return script
