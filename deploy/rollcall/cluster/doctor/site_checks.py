"""Checks this machine's Slurm, enroot, filesystems and GPU driver against the project's runners, for `doctor`."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from rollcall.cluster.doctor.proposals import (
    SETUP_FILE,
    allows_private_networks,
    enroot_release,
    has_pyxis,
    missing_enroot_helpers,
    module_commands,
    output_of,
)
from rollcall.cluster.host import slurm
from rollcall.cluster.host.records import create_record
from rollcall.cluster.images.container import cache_folder
from rollcall.cluster.images.machine import enroot_setting
from rollcall.cluster.state.store import Store
from rollcall.config.paths import nearest_existing
from rollcall.config.runner import Runner

MOUNT_TABLE = Path("/proc/self/mounts")
_NETWORK_FILESYSTEMS = re.compile(r"nfs4?|lustre|gpfs|beegfs|wekafs|ceph|cifs|smb3|panfs|virtiofs|fuse\..+")
_UNPACKED_IMAGE_GIB = 50


class Observation(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str


def observe(project: Path, runners: Sequence[Runner]) -> Iterator[Observation]:
    store = Store.of_project(project)
    on_slurm = [runner for runner in runners if runner.executor == "slurm"]
    yield _runs_folder(store.root)
    yield from _slurm(on_slurm)
    caches = {cache_folder(store, project, runner) for runner in runners if runner.uses_container}
    if on_slurm and shutil.which("sbatch"):
        yield from _shared([store.root, project, Path(sys.prefix), *sorted(caches - {store.cache})])
    if any(runner.launcher in ("enroot", "pyxis") for runner in runners) or shutil.which("enroot"):
        yield from _enroot(is_used=any(runner.launcher == "enroot" for runner in runners))
    if any(runner.launcher == "apptainer" for runner in runners):
        version = output_of("apptainer", "--version").strip()
        absent = "it does not run here. If a module provides it, load that in the runner's `setup`."
        yield Observation("ok" if version else "warning", "Apptainer", version or absent)
    if (commands := module_commands()) and not any(runner.setup for runner in runners):
        text = f"jobs get the modules of the shell that queues them. To keep these, write `{commands}` to {SETUP_FILE}."
        yield Observation("ok", "setup", text)
    if not allows_private_networks() and (names := [runner.name for runner in runners if runner.private_network]):
        text = (
            "this machine refuses user namespaces, so a job with a router, Dynamo or a benchmark's vLLM would fail as "
            f"it starts. If the nodes do too, give these runners `private-network: false`: {', '.join(names)}."
        )
        yield Observation("warning", "namespaces", text)
    if any(runner.launcher == "pyxis" for runner in runners) and shutil.which("srun") and not has_pyxis():
        yield Observation("problem", "pyxis", "srun has no --container-image. Use `launcher: enroot`.")
    yield from _driver(sorted(file for cache in caches for file in (cache / "images").glob("[!.]*.sqsh")))


def _runs_folder(root: Path) -> Observation:
    folder = nearest_existing(root)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".rollcall-doctor-") as scratch:
            create_record(Path(scratch, "probe"), {})
    except OSError as error:
        fix = "Set ROLLCALL_RUNS to a folder that you can write to, on a filesystem with hard links."
        return Observation("problem", "runs folder", f"{root}: {error.strerror}. {fix}")
    return Observation("ok", "runs folder", f"{root}: {_filesystem(folder)}, {_free_gib(folder)} GiB free")


def _slurm(runners: list[Runner]) -> Iterator[Observation]:
    if not shutil.which("sbatch"):
        names = ", ".join(runner.name for runner in runners)
        text = f"sbatch is not on PATH, so these runners cannot be used here: {names}." if runners else "not used"
        yield Observation("warning" if runners else "ok", "Slurm", text)
        return
    try:
        settings, kinds = slurm.settings(), slurm.node_kinds()
    except slurm.SlurmError as error:
        yield Observation("problem", "Slurm", str(error))
        return
    yield Observation("ok", "Slurm", f"{settings.get('SLURM_VERSION')}, MaxArraySize {settings.get('MaxArraySize')}")
    for runner in runners:
        yield _partition(runner, kinds)


def _partition(runner: Runner, kinds: list[slurm.NodeKind]) -> Observation:
    subject, nodes = f"runner {runner.name}", slurm.in_partition(kinds, runner.partition)
    if not nodes:
        known = ", ".join(sorted({kind.partition for kind in kinds}))
        return Observation("problem", subject, f"Slurm has no partition {runner.partition or 'by default'}: {known}.")
    node = max(nodes, key=lambda kind: kind.gpus(runner.gres))
    if (gpus := node.gpus(runner.gres)) < runner.gpus_per_node:
        text = f"gpus-per-node is {runner.gpus_per_node}, but its nodes have {gpus} of `{runner.gres}`."
        return Observation("problem", subject, text)
    return Observation("ok", subject, f"partition {node.partition}: {gpus} GPUs and {node.cpus} CPUs a node")


def _shared(paths: list[Path]) -> Iterator[Observation]:
    for path in paths:
        if not _NETWORK_FILESYSTEMS.fullmatch(kind := _filesystem(path)):
            text = f"{path} is on {kind}, which other nodes may not see. Every compute node needs it at this path."
            yield Observation("warning", "shared files", text)


def _enroot(is_used: bool) -> Iterator[Observation]:
    version = output_of("enroot", "version").strip()
    if not version:
        text = "it does not run here. If only the compute nodes have it, check there: srun rollcall doctor"
        yield Observation("warning", "enroot", text)
        return
    if enroot_release(version) < (3, 4, 1):
        yield Observation("warning", "enroot", f"{version} cannot import images with OCI manifests; 3.4.1 can.")
    else:
        yield Observation("ok", "enroot", version)
    if missing := missing_enroot_helpers(version, to_start=is_used):
        yield Observation("problem", "enroot", f"it needs {', '.join(missing)} to import and start an image.")
    yield _enroot_temp()


def _enroot_temp() -> Observation:
    name = enroot_setting("ENROOT_TEMP_PATH") or os.environ.get("TMPDIR", "/tmp")
    folder = nearest_existing(Path(os.path.expandvars(name.strip())))
    kind, free = _filesystem(folder), _free_gib(folder)
    fix = "Point ENROOT_TEMP_PATH at a node-local disk"
    if _NETWORK_FILESYSTEMS.fullmatch(kind):
        return Observation("warning", "enroot", f"{name} is on {kind}, where layers cannot be unpacked. {fix}.")
    if free < _UNPACKED_IMAGE_GIB:
        text = f"{name} has {free} GiB free, and vLLM's image may need {_UNPACKED_IMAGE_GIB}. {fix} with room."
        return Observation("warning", "enroot", text)
    return Observation("ok", "enroot", f"ENROOT_TEMP_PATH {name}: {kind}, {free} GiB free")


def _driver(squash_files: list[Path]) -> Iterator[Observation]:
    driver = re.search(r"CUDA Version: *(\d+)\.(\d+)", output_of("nvidia-smi"))
    if not driver:
        yield Observation(
            "ok", "GPU driver", "no NVIDIA driver here; `srun --gres=gpu:1 rollcall doctor` checks a node's"
        )
        return
    has = f"the driver runs CUDA {driver[1]}.{driver[2]}"
    yield Observation("ok", "GPU driver", has + ("" if squash_files else "; no image is imported to compare it with"))
    for file in squash_files:
        environment = output_of("unsquashfs", "-cat", str(file), "etc/environment")
        wanted = re.search(r"^NVIDIA_REQUIRE_CUDA=.*?cuda>=(\d+)\.(\d+)", environment, re.MULTILINE)
        if wanted and (int(wanted[1]), int(wanted[2])) > (int(driver[1]), int(driver[2])):
            text = f"{has}, but {file.name} asks for {wanted[1]}.{wanted[2]}. Use an image built for an older CUDA."
            yield Observation("warning", "GPU driver", text)


def _filesystem(path: Path) -> str:
    rows = (line.split() for line in MOUNT_TABLE.read_text(errors="replace").splitlines())
    kinds = {Path(row[1].replace("\\040", " ")): row[2] for row in rows}
    path = path.resolve()
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "an unknown filesystem")


def _free_gib(folder: Path) -> int:
    return shutil.disk_usage(folder).free // 2**30
