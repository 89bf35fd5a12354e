"""Proposes runners from what Slurm, this machine and this shell show, for `doctor`."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any, get_args

from rollcall.cluster.host import slurm
from rollcall.cluster.submit import executors
from rollcall.cluster.submit.resources import gpu_options
from rollcall.config.runner import Runner
from rollcall.spec.masking import Masker
from rollcall.spec.settings import RunnerGpuRequest

SETUP_FILE = "runners/modules.sh"
_SITE_VARIABLE = re.compile(r"(NCCL|GLOO|UCX|FI|ENROOT)_\w+|APPTAINER_TMPDIR|HF_HUB_OFFLINE")


def proposed_runners(project: Path) -> dict[str, dict[str, Any]]:
    """Proposes a runner for each partition and type of GPU, or else a local one."""
    shared: dict[str, Any] = {} if allows_private_networks() else {"private-network": False}
    try:
        kinds = sorted(slurm.node_kinds(), key=lambda kind: (kind.gpus(), -kind.memory_mib))
    except slurm.SlurmError:
        gpus = len(re.findall(r"^GPU \d", output_of("nvidia-smi", "--list-gpus"), re.MULTILINE))
        return {"gpu" if gpus else "cpu": {"executor": "local", "launcher": "none", "gpus-per-node": gpus} | shared}
    shared |= {"setup": SETUP_FILE} if (project / SETUP_FILE).is_file() else {}
    masker = Masker(os.environ)
    variables = {name: value for name, value in sorted(os.environ.items()) if _SITE_VARIABLE.fullmatch(name)}
    variables = {name: value for name, value in variables.items() if masker.text(value) == value}
    # The last of each wins: the smallest node with the most GPUs.
    nodes = {(kind.partition, gres): kind for kind in kinds for gres in _whole_gpus(kind)}
    nodes |= {(kind.partition, "gpu"): kind for kind in kinds if all(kind.partition != each for each, _ in nodes)}
    launcher, runners = _launcher(), {}
    for (partition, gres), kind in nodes.items():
        is_mixed = sum(each == partition for each, _ in nodes) > 1
        name = f"{partition}-{gres.rpartition(':')[2]}" if is_mixed else partition
        runners[name] = _runner(kind, gres, launcher) | shared | ({"variables": dict(variables)} if variables else {})
    return runners


def module_commands() -> str | None:
    modules = os.environ.get("LOADEDMODULES")
    return shlex.join(["module", "load", *modules.split(":")]) if modules else None


def allows_private_networks() -> bool:
    """Says whether this user can make a network namespace, as a job does for its TCP servers."""
    forms = (["--net"], ["--map-root-user", "--net"])
    return not shutil.which("unshare") or any(output_of("unshare", *form, "echo", "made") for form in forms)


def enroot_release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def missing_enroot_helpers(version: str, to_start: bool) -> list[str]:
    """Lists what enroot lacks to import an image, and with `to_start` to start its file. pyxis unpacks that instead."""
    is_old = enroot_release(version) < (4, 1)
    mounters = ["squashfuse", *(["fuse-overlayfs"] if is_old else [])] if to_start else []
    return [name for name in ("mksquashfs", "unsquashfs", *mounters) if not shutil.which(name)]


def has_pyxis() -> bool:
    return "--container-image" in output_of("srun", "--help")


def output_of(*command: str) -> str:
    """Returns the command's output, which is empty if the command is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _launcher() -> str:
    if (version := output_of("enroot", "version")) and not missing_enroot_helpers(version, to_start=True):
        return "enroot"
    return "pyxis" if has_pyxis() else "apptainer" if shutil.which("apptainer") else "none"


def _whole_gpus(kind: slurm.NodeKind) -> list[str]:
    return [name for name, count in kind.gres_counts if kind._replace(gres_counts=((name, count),)).gpus()]


def _runner(kind: slurm.NodeKind, gres: str, launcher: str) -> dict[str, Any]:
    runner = {
        "executor": "slurm",
        "launcher": launcher,
        "partition": kind.partition,
        "arch": platform.machine(),
        "gpus-per-node": kind.gpus(gres),
        "gres": gres,
        "cpus-per-node": kind.cpus,
        **({"host-memory-gib": kind.memory_mib // 1024} if kind.memory_mib >= 1024 else {}),
        "time-limit-minutes": min(kind.max_minutes or Runner.time_limit_minutes, Runner.time_limit_minutes),
    }
    for form in get_args(RunnerGpuRequest) if kind.gpus(gres) else ():
        request = gpu_options(Runner("", runner | {"gpu-request": form}), 1)
        if executors.trial({"partition": kind.partition, "nodes": 1, "time": 2, **request}) is None:
            return runner | {"gpu-request": form}
    return runner
