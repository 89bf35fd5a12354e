"""Gives a job compile caches of its own, filled with what the user's earlier jobs of its kind have compiled.

Jobs cannot share the libraries' folders. vLLM rewrites its index in place, so a kill leaves one that fails every later
start, and Inductor names its unfinished files by process id, which nodes have in common. The caches cannot move either,
since Triton's and vLLM's hold their own absolute paths. So a job works in a folder on its node's disk, and reaches it
by a link in /tmp, whose path is the same on every node. Nothing here may import torch, or fail a job.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib.metadata
import itertools
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from rollcall.spec import JobSpec
from rollcall.spec.compiled import ARCHIVES_VARIABLE, CACHE_VARIABLES, WORK_VARIABLE, is_private
from rollcall.spec.fingerprints import file_hash, hash_of_json
from rollcall_runner.runtime.compile_archive import Listing, listing, pack, unpack

log = logging.getLogger(__name__)
ARCHIVE_VERSION = 1
LINKS = Path("/tmp")  # not $TMPDIR, which many sites name after the job
_current: _Caches | None = None


class _Caches:
    def __init__(self, spec: JobSpec, node: int, cleanup: ExitStack) -> None:
        archives = Path(os.environ[ARCHIVES_VARIABLE])
        (links := LINKS / f"rollcall-links-{archives.name}").mkdir(mode=0o700, exist_ok=True)
        _held(links, cleanup)
        self.links = _vacant(links, cleanup)
        self._folder = _vacant(Path(os.environ[WORK_VARIABLE]), cleanup)
        (self.links / "caches").symlink_to(self._folder)
        kind = hash_of_json([str(self.links), node, _kind_of(spec)])[:24]
        self._archive = _held(archives, cleanup) / f"v{ARCHIVE_VERSION}-{kind}.zip"
        self._proven = self.links / "proven"  # a file, since the ranks are processes of their own
        self._unpacked, self._cleanup = self._unpack(), cleanup

    def keep(self) -> None:
        with contextlib.suppress(OSError):
            self._proven.touch(exist_ok=False)  # only the node's first rank to come gets further
            if (files := listing(self._folder)).items() - self._unpacked.items():
                (packing := threading.Thread(target=self._pack, args=[files], name="compile caches")).start()
                self._cleanup.callback(packing.join)

    def drop_unless_proven(self) -> None:
        """Removes an archive with which the job has never worked, so that a retry compiles anew."""
        with contextlib.suppress(OSError):
            if self._unpacked and not self._proven.exists():
                self._archive.unlink()

    def _unpack(self) -> Listing:
        try:
            files = unpack(self._archive, self._folder)
        except Exception as error:  # damage raises errors of many kinds in zipfile
            _empty(self._folder)
            is_first = isinstance(error, FileNotFoundError)
            log.info("The compile caches start empty%s.", "" if is_first else f": their archive is unusable ({error})")
            return {}
        log.info("The compile caches start with an earlier job's %.1f MB.", sum(files.values()) / 1e6)
        return files

    def _pack(self, files: Listing) -> None:
        try:
            pack(self._folder, files, self._archive)
        except OSError as error:
            log.warning("The compile caches are not kept for later jobs: %s.", error.strerror or error)


@contextlib.contextmanager
def compile_caches(spec: JobSpec, node: int) -> Iterator[None]:
    """Points the libraries at the job's caches, where the host offers archives. The ranks inherit them."""
    global _current
    with ExitStack() as cleanup:
        if os.environ.get(ARCHIVES_VARIABLE) and spec.scenario in ("rl", "sft"):
            try:
                _current = _Caches(spec, node, cleanup)
            except (OSError, subprocess.SubprocessError) as error:
                log.info("This job reuses only what its node has compiled: %s.", error)
            else:
                os.environ.update({each: f"{_current.links}/caches/{name}" for name, each in CACHE_VARIABLES.items()})
        try:
            yield
            if _current:
                _current.drop_unless_proven()
        finally:
            _current = None


def keep_compiled() -> None:
    """Archives the caches in the background, once. Call it when the job's parts have all worked, and none compiles."""
    if _current:
        _current.keep()


def lasting_path(model: Path, private: Path) -> Path:
    """Returns a path to a model that is the same in every job, since vLLM keys its compiled models by path."""
    if _current and model.is_relative_to(private):
        link = _current.links / f"model-{file_hash(model / 'config.json')[:16]}"
        with contextlib.suppress(OSError):  # the leader of another engine may have been first
            link.symlink_to(model)
        return link if link.exists() else model
    return model


def _held(folder: Path, cleanup: ExitStack) -> Path:
    """Returns a path that leads to this very folder, whatever a teammate renames in the one above it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    cleanup.callback(os.close, descriptor)
    if not is_private(os.fstat(descriptor)):
        raise OSError(f"{folder} is another user's, or open to others")
    return Path(f"/proc/self/fd/{descriptor}")


def _vacant(parent: Path, cleanup: ExitStack) -> Path:
    """Takes the first numbered folder that no running job has, and empties it of what a killed one has left."""
    for number in itertools.count():
        (folder := parent / str(number)).mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
    _empty(folder)
    if any(folder.iterdir()):
        raise OSError(f"{folder} cannot be emptied")
    cleanup.callback(_empty, folder)
    return folder


def _empty(folder: Path) -> None:
    for path in folder.glob("*"):
        shutil.rmtree(path, ignore_errors=True)  # it leaves files and links
        with contextlib.suppress(OSError):
            path.unlink()


def _kind_of(spec: JobSpec) -> list[object]:
    """Lists what jobs have in common to share an archive. Within one, the libraries' own keys tell entries apart.

    vLLM's keys leave out the GPU, and every library's leave out the driver.
    """
    packages = [[each.version for each in importlib.metadata.distributions(name=name)] for name in ("torch", "triton")]
    software = [spec.image_digest, sys.executable, os.environ.get("ROLLCALL_VLLM_PYTHON"), packages]
    instructions = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())[:1]
    hardware = [platform.machine(), instructions, _gpu() if spec.gpus else None]
    return [software, hardware, spec.model, spec.precision, spec.gpus, spec.nodes]


def _gpu() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    kinds = set(subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines())
    if len(kinds) != 1:
        raise OSError("its GPUs are not all of one kind")
    return kinds.pop()
