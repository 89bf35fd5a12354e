"""Writes the run's manifest, with what only the runner can see: the packages and the hardware."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from rollcall.spec import JobResult, JobSpec, RunFolder
from rollcall.spec.manifest import write_run_manifest
from rollcall.spec.masking import own_masker


def write_manifest(spec: JobSpec, folder: RunFolder) -> None:
    succeeded = JobResult.read(folder.result).succeeded
    if succeeded and _is_sealed(folder):
        return  # a new inventory would vouch for whatever has been changed since
    # The order is reversed, so that the copy that Python imports wins over one further down the path.
    packages = {package.name: package.version for package in reversed(list(importlib.metadata.distributions()))}
    environment = {
        "python": platform.python_version(),
        "packages": {name: version for name, version in packages.items() if name},
        "hardware": _hardware(spec.gpus),
    }
    command = [sys.executable, "-m", "rollcall_runner", str(folder.root)]
    write_run_manifest(masked_spec(spec), folder, command, 0 if succeeded else 1, environment)


def masked_spec(spec: JobSpec) -> JobSpec:
    """Masks the secrets in a spec. A key may be among a server's flags, or in the submitting command."""
    masker = own_masker()
    return dataclasses.replace(spec, settings=masker.json(spec.settings), provenance=masker.json(spec.provenance))


def _is_sealed(folder: RunFolder) -> bool:
    try:
        return bool(json.loads(folder.manifest.read_bytes())["return_code"] == 0)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _hardware(gpus: int) -> dict[str, Any]:
    """Describes the hardware by way of nvidia-smi, since this process must not start CUDA."""
    hardware: dict[str, Any] = {"arch": platform.machine(), "cpus": len(os.sched_getaffinity(0))}
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        hardware["cpu"] = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    if gpus:
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader,nounits"]
        with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
            first = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()[0]
            name, mebibytes, driver = (part.strip() for part in first.split(","))
            hardware |= {"gpu": name, "driver": driver}
            hardware["gpu_memory_bytes"] = int(mebibytes) << 20
    return hardware
