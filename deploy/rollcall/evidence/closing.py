"""Completes a run's bundle on the host once the runner has ended, however it ended."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import os
import re
import shutil
import sys
from pathlib import Path

from rollcall.evidence.objects import read_object
from rollcall.spec import JobResult, JobSpec, RunFolder, UserError
from rollcall.spec.manifest import MANIFEST_VERSION, file_entry, listed, seal, write_run_manifest

LARGEST_COPY = 2**20
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|(?:API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.I)
_SHORTEST_SECRET = 8


def close_bundle(spec: JobSpec, folder: RunFolder, return_code: int | None, overlay_lock: Path) -> None:
    """The job's outcome stands even if this fails; `verify` then names what is amiss."""
    try:
        _keep_inputs(spec, folder, overlay_lock)
        for path in folder.logs.rglob("*"):
            _mask_log(path)
        touched = [folder.result.name] if _mask_result(folder) else []
        manifest = read_object(folder.manifest, MANIFEST_VERSION) or {}
        if "files" not in manifest:  # the runner was killed, or never started
            write_run_manifest(spec, folder, ["python3", "-m", "rollcall_runner", str(folder.root)], return_code, {})
            manifest = read_object(folder.manifest, MANIFEST_VERSION) or {}
        # The rest keeps the runner's hashes: a trained model takes minutes to read.
        touched += [name for name in listed(folder.root) if name.startswith(("logs/", "inputs/"))]
        manifest["files"] |= {name: file_entry(folder.root / name) for name in touched}
        seal(folder.root, manifest)
    except (OSError, UserError) as error:
        print(f"The bundle of {spec.id} could not be completed: {error}", file=sys.stderr)


def withdraw_targets(spec: JobSpec, folder: RunFolder) -> None:
    """A runner that is killed cannot take its own files out of Prometheus's sight."""
    with contextlib.suppress(OSError):
        for path in folder.targets.glob(f"{spec.id}.*.json"):
            path.unlink(missing_ok=True)


def _keep_inputs(spec: JobSpec, folder: RunFolder, overlay_lock: Path) -> None:
    """A large file is linked to the snapshot's read-only copy, which takes no space, or else known by its hash."""
    known = spec.provenance
    names = [name for name in known.get("files", ()) if name not in known.get("withheld", ())]
    sources = {name: Path(spec.project_dir) / name for name in names}
    if spec.image:
        sources[f"images/{overlay_lock.name}"] = overlay_lock
    for name, source in sources.items():
        target = folder.inputs / name
        if source.is_file() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.stat().st_size <= LARGEST_COPY:
                shutil.copyfile(source, target)
            else:
                with contextlib.suppress(OSError):
                    target.hardlink_to(source)


def masked(text: str) -> str:
    """Without the values of this process's secret variables, which the job had too."""
    for secret in _secrets():
        text = text.replace(secret, "*" * len(secret))
    return text


def _secrets() -> list[str]:
    values = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    return sorted((value for value in values if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)


def _mask_result(folder: RunFolder) -> bool:
    result = JobResult.read(folder.result)
    if not result.error or masked(result.error) == result.error:
        return False
    dataclasses.replace(result, error=masked(result.error)).write(folder.result)
    return True


def _mask_log(path: Path) -> None:
    """In place, since it may be large, and `logs -f` may be reading it."""
    if not _secrets() or path.is_symlink() or not path.is_file() or not path.stat().st_size:
        return
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [found.span() for each in _secrets() for found in re.finditer(re.escape(os.fsencode(each)), content)]
        for start, end in spans:
            os.pwrite(file.fileno(), b"*" * (end - start), start)
