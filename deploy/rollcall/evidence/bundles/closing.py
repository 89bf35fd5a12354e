"""Completes a run's bundle on the host once the runner has ended, however it ended."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import sys
from pathlib import Path

from rollcall.evidence.objects import read_object
from rollcall.spec import JobResult, JobSpec, RunFolder, UserError
from rollcall.spec.manifest import MANIFEST_VERSION, file_entry, listed, seal, write_run_manifest
from rollcall.spec.masking import Masker

LARGEST_COPY = 2**20
_BLOCK_BYTES = 2**22


def close_bundle(spec: JobSpec, folder: RunFolder, return_code: int | None, overlay_lock: Path) -> None:
    """Completes a run folder: keeps its inputs, masks its logs and seals its manifest.

    The job's outcome stands even if this fails; `verify` then names what is amiss.
    """
    masker = Masker(os.environ, spec.provenance.get("runner", {}).get("env", ()))
    try:
        _keep_inputs(spec, folder, overlay_lock)
        for path in folder.logs.rglob("*"):
            _mask_log(path, masker)
        touched = [folder.result.name] if _mask_result(folder, masker) else []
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
    """Removes a job's Prometheus targets, which a runner that was killed has left behind."""
    with contextlib.suppress(OSError):
        for path in folder.targets.glob(f"{spec.id}.*.json"):
            path.unlink(missing_ok=True)


def _keep_inputs(spec: JobSpec, folder: RunFolder, overlay_lock: Path) -> None:
    """Copies a job's input files into its run folder.

    A large file is linked to the snapshot's read-only copy, which takes no space, or else known by its hash.
    """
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
                target.touch(mode=source.stat().st_mode & 0o044 | 0o600)  # no more readable than it was
                shutil.copyfile(source, target)
            else:
                with contextlib.suppress(OSError):
                    target.hardlink_to(source)


def _mask_result(folder: RunFolder, masker: Masker) -> bool:
    result = JobResult.read(folder.result)
    if not result.error or masker.text(result.error) == result.error:
        return False
    dataclasses.replace(result, error=masker.text(result.error)).write(folder.result)
    return True


def _mask_log(path: Path, masker: Masker) -> None:
    """Masks the log in place, since it may be large, and `logs -f` may be reading it."""
    if not masker or path.is_symlink() or not path.is_file():
        return
    with path.open("r+b") as file:
        while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
            if (hidden := masker.data(block)) != block:
                os.pwrite(file.fileno(), hidden, file.tell() - len(block))
