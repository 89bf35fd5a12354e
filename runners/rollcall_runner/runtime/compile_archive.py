"""Keeps a job's compile caches as one file on the shared filesystem, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import zipfile
from pathlib import Path

from rollcall.spec import staged
from rollcall.spec.compiled import is_spent

Listing = dict[str, int]  # each file's size, by its path within the caches
MOST_BYTES = 2**31
_ROOM = 20  # so many times the archive's size must be free, since checkpoints need that disk more
# An archive leaves out unfinished writes, locks, and what vLLM has measured of this very node.
_LEFT_OUT = re.compile(r"tmp\.pid_|\.(tmp|lock|pyc)$|^vllm/(gpu_p2p_access|startup_plan)")


def listing(caches: Path) -> Listing:
    found = {}
    for parent, _, names in os.walk(caches):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                if not _LEFT_OUT.search(name := str(path.relative_to(caches))):
                    found[name] = path.stat().st_size
    return found


def unpack(archive: Path, caches: Path) -> Listing:
    """Unpacks an archive into the caches, checking each file's CRC. An error may leave some files behind."""
    with zipfile.ZipFile(archive) as packed:
        packed.extractall(caches)
        files = {member.filename: member.file_size for member in packed.infolist()}
        if packed.comment != b"%d" % len(files):  # the list of files has no CRC
            raise zipfile.BadZipFile("its list of files is damaged")
    with contextlib.suppress(OSError):
        os.utime(archive)
    return files


def pack(caches: Path, files: Listing, archive: Path) -> None:
    """Replaces the archive with the caches' files. Of jobs that do so at once, the last wins."""
    for other in archive.parent.iterdir():
        with contextlib.suppress(OSError):
            if is_spent(other):
                other.unlink()
    if (size := sum(files.values())) > MOST_BYTES:
        archive.unlink(missing_ok=True)  # the next job begins afresh, without what earlier ones have piled up
        raise OSError(errno.EFBIG, f"they have grown past {MOST_BYTES >> 30} GiB")
    if shutil.disk_usage(archive.parent).free < _ROOM * size:
        raise OSError(errno.ENOSPC, "the disk of the runs folder is nearly full")
    with staged(archive) as partial, partial.open("xb") as file:
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as packed:
            packed.comment = b"%d" % len(files)
            for name in files:
                packed.write(caches / name, name)
        file.flush()
        os.fsync(file.fileno())
