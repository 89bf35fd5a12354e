"""Builds a launcher script's commands, with the image's cached files, the mounts and the variables."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rollcall.cluster.host.children import Command
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.model_files import model_folder
from rollcall.cluster.state.snapshot import SnapshotFolder
from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.fit.exposure import SHARED_NETWORK_VARIABLE
from rollcall.registry.reference import ImageRef
from rollcall.registry.resolved import hf_home
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.claims import CLAIM_VARIABLE
from rollcall.spec.masking import NAMED_VARIABLE

_PASSED = re.compile(
    r"(HF|NCCL|VLLM|TORCH|PYTORCH|GLOO|PIP)_\w+|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS|(?i:(https?|no|all)_proxy)"
)
# Code tells a library from the user's own by this name. Without it dill, and so `datasets`, fails on pyarrow's tables.
_PACKAGES = "site-packages"
# Runs in the container: keeps the image's own PYTHONPATH, which only a shell in there can see.
_ENTER = 'cd "$1" && export PYTHONPATH="$2${PYTHONPATH:+:$PYTHONPATH}" && shift 2 && exec env "$@"'


class Mount(NamedTuple):
    source: str
    target: str
    mode: str = "rw"


def cache_folder(store: Store, project: Path, runner: Runner) -> Path:
    if not runner.cache_dir:
        return store.cache
    if "$" in (folder := os.path.expandvars(runner.cache_dir)):
        raise UserError(f"runner {runner.name}: `cache-dir: {folder}` names a variable that is not set. Export it.")
    return (project / Path(folder).expanduser()).resolve()


@dataclass(frozen=True)
class Container:
    reference: str  # REGISTRY#REPOSITORY:sha256:HEX
    runner: Runner
    launcher: Path
    overlay_lock: Path
    cache: Path

    @property
    def name(self) -> str:
        """Names the image by its digest and architecture, whichever registry or tag led to it."""
        return f"sha256-{self.reference.rpartition(':')[2]}-{self.runner.arch}"

    @property
    def squash_file(self) -> Path:
        return self.cache / "images" / f"{self.name}.sqsh"

    @property
    def overlay(self) -> Path:
        lock = hashlib.sha256(self.overlay_lock.read_bytes()).hexdigest()[:16]
        return self.cache / "overlays" / f"{self.name}-{lock}"

    @property
    def home(self) -> Path:
        """Returns the container's home folder, where Triton and vLLM cache what they compile."""
        return self.cache / "homes" / self.name

    @property
    def is_ready(self) -> bool:
        return self.squash_file.exists() and self.overlay.exists()

    def import_command(self, output: Path) -> Command:
        return Command(["bash", str(self.launcher), "import"], self._environment() | {"SQUASH_FILE": str(output)})

    def overlay_command(self, output: Path) -> Command:
        install = ["python3", "-m", "pip", "install", "--no-deps", "--require-hashes", "--no-cache-dir"]
        install += ["--disable-pip-version-check", "--target", str(output / _PACKAGES), "-r", str(self.overlay_lock)]
        mounts = [_same_path(output, "rw"), _same_path(self.overlay_lock, "ro")]
        return self._start(["env", f"HOME={self.home}", *install], mounts, gpus=False)

    def runner_command(
        self, spec: JobSpec, run: Path, code: Path, read_only: Iterable[Path], arguments: Sequence[str]
    ) -> Command:
        hub_folders = {"HF_HOME": hf_home()}
        hub_folders |= {name: Path(value) for name in _HUB_CACHES if (value := os.environ.get(name))}
        for folder in hub_folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        mounts = [_same_path(path, "ro") for path in (*read_only, self.overlay, *model_paths(spec))]
        mounts += [_same_path(path, "rw") for path in (run, *hub_folders.values())]
        if spec.telemetry.listen not in (None, "none"):
            RunFolder(run).targets.mkdir(exist_ok=True)
            mounts.append(_same_path(RunFolder(run).targets, "rw"))
        variables = hub_folders | {"HOME": self.home, **RUNNER_VARIABLES}
        variables |= {name: os.environ.get(name, "") for name in _OF_ATTEMPT}
        command = ["sh", "-c", _ENTER, "sh", spec.project_dir, f"{code}:{self.overlay / _PACKAGES}"]
        command += [f"{name}={value}" for name, value in variables.items()]
        return self._start([*command, "python3", *arguments], mounts, gpus=spec.gpus > 0)

    def _start(self, command: Sequence[str], mounts: list[Mount], gpus: bool) -> Command:
        self.home.mkdir(parents=True, exist_ok=True)
        mounts = [*mounts, _same_path(self.home, "rw"), *map(_configured_mount, self.runner.mounts)]
        by_target = {mount.target: mount for mount in mounts}
        environment = self._environment() | {
            "NVIDIA_VISIBLE_DEVICES": "all" if gpus else "void",  # CUDA_VISIBLE_DEVICES picks the job's own
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        }
        names = [*passed_variables(self.runner), "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"]
        environment["CONTAINER_RC"] = str(Path(__file__).with_name("no_entrypoint.sh"))
        environment["CONTAINER_ENV"] = " ".join(dict.fromkeys(names))
        environment["CONTAINER_MOUNTS"] = "\n".join(":".join(by_target[target]) for target in sorted(by_target))
        return Command(["bash", str(self.launcher), "start", *command], environment)

    def _environment(self) -> dict[str, str]:
        return {
            **os.environ,
            NAMED_VARIABLE: " ".join(self.runner.env),
            "IMAGE": self.reference,
            "IMAGE_ARCH": self.runner.arch,
            "SQUASH_FILE": str(self.squash_file),
        }


_OF_ATTEMPT = (NAMED_VARIABLE, CLAIM_VARIABLE, SHARED_NETWORK_VARIABLE)
_HUB_CACHES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE")
# The safe path keeps a project's own files, such as a random.py, from hiding the libraries.
RUNNER_VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}


def passed_variables(runner: Runner) -> list[str]:
    names = [name for name in sorted(os.environ) if name in runner.env or _PASSED.fullmatch(name)]
    for name in names:
        if "\n" in os.environ[name]:
            raise UserError(f"The variable {name} spans lines, which a container cannot be given. Unset or encode it.")
    return names


def model_paths(spec: JobSpec) -> set[Path]:
    """Returns a local model's folder, and the folders that its symbolic links lead to."""
    folder = model_folder(spec)
    return {folder} | {file.resolve().parent for file in folder.iterdir() if file.exists()} if folder else set()


def check_mountable(path: Path) -> None:
    if match := re.search(r"[\s:,\\]", str(path)):
        raise UserError(
            f"{str(path)!r} holds {match[0]!r}, and enroot and pyxis cannot mount such a path. Rename the folder."
        )


def _same_path(path: Path, mode: str) -> Mount:
    check_mountable(path)
    return Mount(str(path), str(path), mode)


def _configured_mount(text: str) -> Mount:
    source, *rest = text.split(":")
    return Mount(source, *(rest or [source]))


def enroot_reference(image: ImageRef, digest: str | None) -> str:
    """Writes an image in the one form that every enroot since 3.0.1 reads. Only a dry run lacks the digest."""
    return f"{image.registry}#{image.repository}:{digest or image.tag}"


def container_of(store: Store, batch: Batch, image: str) -> Container:
    snapshot = SnapshotFolder(Path(batch.snapshot))
    cache = cache_folder(store, Path(batch.project), batch.runner)
    return Container(batch.images[image], batch.runner, snapshot.launcher(batch.runner), snapshot.overlay_lock, cache)
