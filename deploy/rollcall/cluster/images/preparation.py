"""Imports an image and builds its overlay, each once."""

from __future__ import annotations

import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from rollcall.cluster.host.children import Command, run_to_the_end
from rollcall.cluster.host.once import BuildFailed, build_once
from rollcall.cluster.host.records import replace_record
from rollcall.cluster.images.container import Container
from rollcall.cluster.state.failures import Failure, FailureKind, failure

_CONTAINER_ERROR = re.compile(
    r"^\[ERROR\]|^enroot-\w+: |pyxis: |^srun: unrecognized|^FATAL: |: not found$", re.MULTILINE
)
_IMPORT_TRIES = 4


class Worker(Protocol):
    def announce(self, stage: str) -> None: ...

    def pause(self) -> None: ...

    def execute(self, command: Command) -> tuple[int, str]:
        """Runs the command, and returns its exit status and the end of its output."""


class LogWorker:
    """Prepares images outside any job, and writes the output to a file."""

    def __init__(self, log: Path, announce: Callable[[str], None] = lambda stage: None) -> None:
        self._log, self._announce = log, announce

    def announce(self, stage: str) -> None:
        self._announce(stage)

    def pause(self) -> None:
        time.sleep(0.5)

    def execute(self, command: Command) -> tuple[int, str]:
        return run_to_the_end(command, self._log.parent, self._log, lambda _: None)


def prepare(container: Container, worker: Worker, with_overlay: bool = True) -> Failure | None:
    def run(command: Command) -> None:
        status, output = worker.execute(command)
        if status:
            raise BuildFailed(output[-4000:])

    def import_image(partial: Path) -> None:
        if container.is_file:
            raise BuildFailed(f"{container.squash_file} is not on this machine.")
        # enroot never renews its token, which a slow pull outlasts. It keeps the layers that it has got.
        for tries_left in reversed(range(_IMPORT_TRIES)):
            try:
                run(container.import_command(partial))
                break
            except BuildFailed as error:
                if not (tries_left and re.search(r"\b401\b", str(error))):
                    raise
                partial.unlink(missing_ok=True)
        if not partial.exists():
            raise BuildFailed("The launcher's `import` succeeded, but wrote nothing to $SQUASH_FILE.")
        replace_record(container.squash_file.with_suffix(".json"), {"image": container.reference})

    def install_overlay(partial: Path) -> None:
        partial.mkdir()
        run(container.overlay_command(partial))

    steps: list[tuple[FailureKind, str, Path, Callable[[Path], None]]] = [
        ("import", "importing the image", container.squash_file, import_image),
        ("overlay", "building the overlay", container.overlay, install_overlay),
    ]
    for kind, stage, target, build in steps if with_overlay and container.has_overlay else steps[:1]:
        if not target.exists():
            worker.announce(stage)
            try:
                build_once(target, build, worker.pause)
            except BuildFailed as error:
                if kind == "overlay" and "Exec format error" in str(error):  # enroot imports such an image
                    return _wrong_architecture(container, str(error))
                if kind == "overlay" and _CONTAINER_ERROR.search(str(error)):
                    return failure("launch", f"No container of {container.reference} could be started.", str(error))
                return failure(kind, f"The {kind} of {container.reference} failed.", str(error))
    return None


def _wrong_architecture(container: Container, log: str) -> Failure:
    message = f"{container.reference} is not built for this machine's CPU architecture, {platform.machine()}."
    advice = f"Use an image for the runner's `arch`, {container.runner.arch}, and import it on a machine of that kind."
    return failure("import", message, log)._replace(advice=advice)
