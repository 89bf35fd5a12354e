"""Keeps what was worked out from a data set under HF_HOME, which the login node and the job's container both see."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from rollcall.spec import UserError, latex, staged, text
from rollcall.spec.fingerprints import file_hash, hash_of_json
from rollcall.spec.hub_cache import hf_home

CACHE_VERSION = 1
_NAME = "rollcall-data-"
_DAY = 86400
_KEPT_DAYS = 30
log = logging.getLogger(__name__)


def cached_file(key: object, write: Callable[[BinaryIO], object]) -> Path:
    """Returns the file for `key`, which `write` fills unless that has been done. It appears whole or not at all."""
    name = f"v{CACHE_VERSION}-{hash_of_json([key, _code()])[:32]}"
    try:
        return _written(_shared_root() / name, write)
    except OSError as error:  # many sites share one HF_HOME that is read-only
        log.warning("Prepared data cannot be kept under HF_HOME (%s), so each job prepares its own.", error)
    try:
        return _written(_own_root() / name, write)
    except OSError as error:
        fix = "Point HF_HOME at a folder with room for a copy of the data."
        raise UserError(f"the data cannot be prepared ({error.strerror or error}). {fix}") from error


def _written(folder: Path, write: Callable[[BinaryIO], object]) -> Path:
    """Returns the cached file in `folder`, and writes it first if it is missing.

    Each file has a folder, which no rename replaces: on NFS that would take the file from those who read it.
    """
    path = folder / "content"
    if not path.exists():
        _remove_unused(folder.parent)
        try:
            with staged(folder) as partial:
                partial.mkdir()
                with (partial / path.name).open("wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError:
            if not path.exists():  # otherwise another process has just written the same
                raise
    with contextlib.suppress(OSError):
        os.utime(folder)
    return path


def _shared_root() -> Path:
    """Returns this user's cache folder in HF_HOME. It is private, since it quotes the data.

    The folder is found by its owner and not by a name, since a container may give the same user another id.
    """
    home = hf_home()
    home.mkdir(parents=True, exist_ok=True)
    own = [root for root in home.glob(f"{_NAME}*") if root.lstat().st_uid == os.getuid()]
    private = [root for root in own if not root.lstat().st_mode & 0o077]
    return min(private) if private else Path(tempfile.mkdtemp(prefix=f"{_NAME}{time.time_ns()}-", dir=home))


@functools.cache
def _own_root() -> Path:
    root = Path(tempfile.mkdtemp(prefix=_NAME))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _remove_unused(root: Path) -> None:
    for folder in root.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _DAY * (1 if folder.name.startswith(".") else _KEPT_DAYS):
                shutil.rmtree(folder)


@functools.cache
def _code() -> list[str]:
    """Hashes the code of the readers, templates and rewards, since another version may judge rows differently."""
    return [
        file_hash(file)
        for file in (*sorted(Path(__file__).parents[1].rglob("*.py")), Path(text.__file__), Path(latex.__file__))
    ]
