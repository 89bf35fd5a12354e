"""Notes which files the user's code opens, so that a later edit to one outdates the result.

`submit` finds the files that the code names outright. This finds those whose names it computes.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.compiled import CACHE_VARIABLES
from rollcall.spec.reads import content_of, may_be_input, note

_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = frozenset(("open", "os.rename", "sqlite3.connect", "subprocess.Popen", *_LISTINGS))
# These differ between a container, its node and the login node, so their content says nothing of the job.
_SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/var/lib", "/var/run")
_watched: tuple[JobSpec, RunFolder, int] | None = None


def note_reads(spec: JobSpec, folder: RunFolder, rank: int) -> None:
    """Records the files that the user's code opens in this process from now on."""
    global _watched
    if spec.provenance.get("identity", {}).get("files"):
        _watched = spec, folder, rank
        sys.addaudithook(_Watcher(*_watched).hook())


def watched() -> tuple[JobSpec, RunFolder, int] | None:
    """Returns the arguments with which a worker of this process calls `note_reads` in its turn."""
    return _watched


class _Watcher:
    def __init__(self, spec: JobSpec, folder: RunFolder, rank: int) -> None:
        self._folder, self._rank, self._view = folder, rank, Path(spec.project_dir).absolute()
        self._project = os.path.join(spec.provenance.get("project", self._view), "")  # noqa: PTH118 (adds the slash)
        models = (self._view / name for name in (spec.model, spec.setting("teacher")) if name)
        others = (folder.root.parent, *models, sys.prefix, os.environ.get("HF_HOME", sys.prefix))
        # A project may lie inside one of these, and is still watched then.
        self._others = tuple(f"{each}/" for each in others if not self._project.startswith(f"{each}/"))
        software = (*_SYSTEM, sys.base_prefix, *filter(os.path.isabs, sys.path), Path(__file__).parents[2])
        caches = filter(None, map(os.environ.get, ("XDG_CACHE_HOME", *CACHE_VARIABLES.values())))
        places = (f"{each}/" for each in (*software, *caches, "/tmp", tempfile.gettempdir()))
        self._no_inputs = tuple(each for each in places if not self._project.startswith(each))
        self._seen = {(name, False) for name in spec.provenance["files"]}
        self._busy = threading.local()

    def hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS and not getattr(self._busy, "now", False):
                self._busy.now = True
                try:
                    with contextlib.suppress(OSError, ValueError):  # the user's own call reports a bad path
                        self._look(event, arguments, sys._getframe(1))
                finally:
                    self._busy.now = False

        return on_event

    def _look(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        paths, writes = arguments[:1], event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY
        if event == "os.rename":
            paths, writes = arguments[1:2], True
        elif event == "subprocess.Popen":
            paths = tuple(arguments[1])
        elif event in _LISTINGS and "importlib" in caller.f_code.co_filename:
            return
        for path in paths:
            if isinstance(path, str | bytes | os.PathLike) and (name := self._name(os.fsdecode(path), event)):
                self._note(name, writes, caller)

    def _note(self, name: str, writes: bool, caller: FrameType) -> None:
        if (name, writes) in self._seen or not may_be_input(name) or not self._is_users(caller):
            return
        content = None if writes else content_of(self._view, name)
        if writes or content:
            self._seen.add((name, writes))
            note(self._folder, self._rank, name, content)

    def _name(self, path: str, event: str = "") -> str | None:
        """Returns a path's name within the project, or its absolute path if it is outside, or None for no input."""
        if event == "sqlite3.connect":
            path = path.removeprefix("file:").partition("?")[0]
        if event == "open" and path.endswith(".pyc"):  # an import may never open the source
            path = importlib.util.source_from_cache(path)
        path = os.path.abspath(path) + "/" * (event in _LISTINGS)  # noqa: PTH100 (keeps links)
        if path.startswith(f"{self._view}/"):
            return path.removeprefix(f"{self._view}/")
        if path.startswith(self._others):
            return None
        if path.startswith(self._project):
            return path.removeprefix(self._project)
        return None if path.startswith(self._no_inputs) else path

    def _is_users(self, frame: FrameType | None) -> bool:
        while frame and not self._is_in_project(frame.f_code.co_filename):
            frame = frame.f_back
        return frame is not None

    def _is_in_project(self, path: str) -> bool:
        name = self._name(path) if path.startswith("/") else None
        return name is not None and not name.startswith("/")
