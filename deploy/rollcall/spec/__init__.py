"""Defines JobSpec and the run folder's layout, the one contract between the login node and the runner.

This package uses only the standard library, because it is imported inside the image too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rollcall.spec.lookup import setting_of
from rollcall.spec.settings import (
    FixedLengthsSettings,
    ReplaySettings,
    RlSettings,
    RunnerMonitoring,
    ServingSettings,
    SettingKey,
)
from rollcall.spec.shapes import COUNT, Shape, check_shape, has_shape, newer_format, parse_stored
from rollcall.spec.spec_shape import SPEC_SHAPE

SPEC_VERSION = 1
RESULT_VERSION = 1
TRAINING_KINDS = ("rl", "sft")  # of scenario
ResultStatus = Literal["succeeded", "failed"]
State = Literal[
    "running",
    "pending",
    "failed",
    "lost",
    "blocked",
    "unsubmitted",
    "cancelled",
    "private",
    "outdated",
    "outranked",
    "succeeded",
]

# The runner's exit status after SIGUSR2 made it save and stop: the job wants to be requeued.
EXIT_INTERRUPTED = 75
TERMINAL_VARIABLE = "ROLLCALL_TERMINAL_FD"  # where a process whose output is captured may draw progress bars

FIX_RUN = (
    "Restore the file, or remove the job's result.json and `rollcall retry` it: it resumes from its last checkpoint, "
    "and its trained model stays."
)

# `staged` and `discard` call this with the new path before they rename, and it may raise to stop them.
rename_guard: ContextVar[Callable[[Path], None] | None] = ContextVar("rename_guard", default=None)


class UserError(Exception):
    """The user can fix this mistake. The message holds the place, the cause and the fix; no traceback is shown."""


@dataclass(frozen=True)
class JobSpec:
    """Holds all that the runner knows of a job. A stored job's runner refuses a new field: add to `provenance`."""

    id: str
    key: str
    scenario: str  # the kind: rl, fixed-seq-len, ...
    model: str  # a Hub name, or a folder
    precision: str
    framework: str
    gpus: int  # over all nodes; 0 on a CPU runner
    nodes: int
    settings: dict[str, Any]  # resolved values under their config names, defaults filled in
    name: str = ""  # the scenario's own name, such as "pregate"
    runner: str = ""
    image: str = ""
    image_digest: str | None = None
    model_revision: str | None = None
    project_dir: str = "."  # relative data paths, model folders and the reward module are found here
    origin: str = ""  # "file:line" of the scenario, for messages
    provenance: dict[str, Any] = field(default_factory=dict)  # hashes, commit and command, for the manifest
    monitoring: dict[str, Any] = field(default_factory=dict)  # the runner's; it is no part of the id
    version: int = SPEC_VERSION

    @property
    def is_training(self) -> bool:
        """Says whether it is of a kind that has the trainer's settings, which `rl` then gives."""
        return self.scenario in TRAINING_KINDS

    @property
    def rl(self) -> RlSettings:
        """Returns the settings of an `rl` or `sft` job."""
        # The typed views are not cached, since `vars` of a spec must stay its fields, which are stored as JSON.
        return RlSettings(self.settings)

    @property
    def replay(self) -> ReplaySettings:
        return ReplaySettings(self.settings)

    @property
    def serving(self) -> ServingSettings:
        return ServingSettings(self.settings)

    @property
    def fixed_lengths(self) -> FixedLengthsSettings:
        """Returns the settings that only a single-node `fixed-seq-len` job has."""
        return FixedLengthsSettings(self.settings)

    @property
    def telemetry(self) -> RunnerMonitoring:
        return RunnerMonitoring(self.monitoring)

    def setting(self, name: SettingKey) -> Any:
        """Reads a setting of a job of any kind. It is None where the job lacks it."""
        return setting_of(self.settings, name)

    def write(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> JobSpec:
        return _from_file(cls, path, SPEC_VERSION, SPEC_SHAPE)


@dataclass(frozen=True)
class JobResult:
    """Says how a job ended. An interrupted job has no result."""

    status: ResultStatus
    error: str | None = None  # for people: the cause, with the log lines that show it
    summary: dict[str, Any] = field(default_factory=dict)
    version: int = RESULT_VERSION

    def __post_init__(self) -> None:
        is_typed = isinstance(self.summary, dict) and isinstance(self.error, str | None)
        if self.status not in ("succeeded", "failed") or not is_typed:
            raise ValueError("its status, error or summary is none that a job writes")

    @property
    def succeeded(self) -> bool:
        return self.status == "succeeded"

    def write(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> JobResult:
        return _from_file(cls, path, RESULT_VERSION, dict)


class _Place:
    """Makes a run folder's path only when it is asked for, since `status` reads few paths of thousands of folders."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: RunFolder, owner: type) -> Path:
        return folder.root / self._name


class RunFolder:
    """Names the paths of one job."""

    spec = _Place("spec.json")
    metrics = _Place("metrics.jsonl")
    samples = _Place("samples")
    logs = _Place("logs")
    checkpoints = _Place("checkpoints")
    export = _Place("checkpoints/hf")  # the trained model, as transformers loads it
    start_model = _Place("checkpoints/start")  # this and the next: see lineage.py
    lineage = _Place("lineage.json")
    fixed_samples = _Place("fixed-samples.json")  # both log-prob paths on the same samples
    requests = _Place("requests.jsonl")  # this and the next: see serving.py
    serving = _Place("serving.jsonl")
    inputs = _Place("inputs")  # the reward's and the data's files
    sinks = _Place("sinks")  # TensorBoard's and Weights & Biases' own files
    result = _Place("result.json")
    manifest = _Place("manifest.json")

    def __init__(self, root: Path) -> None:
        self.root = root

    @property
    def targets(self) -> Path:
        """Returns the folder of Prometheus's targets. All jobs share it, since Prometheus can watch only one."""
        return self.root.parent / ".targets"

    def read_metrics(self) -> list[dict[str, Any]]:
        """Reads the rows of metrics.jsonl, without a last line that is still being written."""
        try:
            lines = self.metrics.read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            return []
        return [_metrics_row(line, f"{self.metrics}:{number}") for number, line in enumerate(lines, 1)]


def _metrics_row(line: bytes, place: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if has_shape(row := parse_stored(line), {"step": COUNT}):
            return row
    raise UserError(f"{place}: this line is no step's metrics. {FIX_RUN}")


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replaces a file, with its mode and group. Readers see the old content or the new, even after a kill."""
    with staged(path) as partial, partial.open("wb") as file:
        with contextlib.suppress(OSError):  # the file is new, or its file system has no modes
            before = path.stat()
            partial.chmod(before.st_mode & 0o777)
            os.chown(partial, -1, before.st_gid)  # the mode would otherwise admit another group
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def partial_of(target: Path) -> Path:
    """Returns a new hidden path beside `target`, at which to build it."""
    return target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a hidden path at which to build a file or folder. Success renames it to `target`; failure removes it."""
    partial = partial_of(target)
    try:
        yield partial
        _rename(partial, target)
    except BaseException:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)
        raise


def discard(path: Path) -> None:
    """Removes a file or folder, if it exists, by moving it into a hidden folder. See claims.py for why."""
    if os.path.lexists(path):
        (hidden := partial_of(path)).mkdir()
        try:
            with contextlib.suppress(FileNotFoundError):
                _rename(path, hidden / path.name)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


def _rename(source: Path, target: Path) -> None:
    if guard := rename_guard.get():
        guard(target)
    try:
        source.replace(target)
    except FileNotFoundError:
        if guard:  # a newer attempt may have removed the hidden path
            guard(target)
        raise


def create_atomically(path: Path, text: str) -> bool:
    """Creates a file unless it exists. Of all who try, on any node, exactly one gets True.

    It makes a hard link, which is atomic on NFS too.
    """
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.draft")
    try:
        write_atomically(draft, text)
        try:
            os.link(draft, path)
        except FileExistsError:
            return draft.stat().st_nlink == 2  # NFS may repeat a link that worked, and report the repeat
        return True
    finally:
        draft.unlink(missing_ok=True)


def _from_file(kind: Any, path: Path, newest: int, shape: Shape) -> Any:
    try:
        fields = parse_stored(path.read_bytes())
        if fields["version"] > newest:
            raise UserError(newer_format(path))
        check_shape(fields, shape)
        return kind(**fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: cannot be read ({error}). {FIX_RUN}") from error
