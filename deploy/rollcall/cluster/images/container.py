"""Builds a launcher script's commands, with the image's cached files, the mounts and the variables."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rollcall.cluster.host.children import Command
from rollcall.cluster.images.compile_folders import compile_folders
from rollcall.cluster.images.environment import variables_of
from rollcall.cluster.images.machine import amd_devices, device_variables
from rollcall.cluster.images.passing import host_environment, named_files, passed_variables, pip_settings
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.model_files import model_folder, teacher_folder
from rollcall.cluster.state.snapshot import SnapshotFolder
from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.config.team import make_shared
from rollcall.fit.exposure import SHARED_NETWORK_VARIABLE
from rollcall.registry.reference import ImageRef
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.claims import CLAIM_VARIABLE
from rollcall.spec.hub_cache import hf_home
from rollcall.spec.masking import NAMED_VARIABLE
from rollcall.spec.serving import RESULTS, workspace_in
from rollcall.sweep.readers import OWNER, make_folder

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
    reference: str  # REGISTRY#REPOSITORY:sha256:HEX, or /PATH:sha256:HEX for the user's own file
    runner: Runner
    launcher: Path
    overlay_lock: Path
    cache: Path
    has_overlay: bool = True  # a benchmark's script runs in the image as it is

    @property
    def name(self) -> str:
        """Names the image by its digest and architecture, whichever registry or tag led to it."""
        return f"sha256-{self.reference.rpartition(':')[2]}-{self.runner.arch}"

    @property
    def is_file(self) -> bool:
        return self.reference.startswith("/")

    @property
    def squash_file(self) -> Path:
        if self.is_file:
            return Path(self.reference.rpartition(":sha256:")[0])
        return self.cache / "images" / f"{self.name}{'.sif' if self.runner.launcher == 'apptainer' else '.sqsh'}"

    @property
    def overlay(self) -> Path:
        lock = hashlib.sha256(self.overlay_lock.read_bytes()).hexdigest()[:16]
        return self.cache / "overlays" / f"{self.name}-{lock}"

    @property
    def home(self) -> Path:
        """Returns the container's home folder, where libraries keep their caches and logins. Each user has one."""
        return self.cache / "homes" / f"{self.name}-{os.getuid()}"

    @property
    def is_ready(self) -> bool:
        return self.squash_file.exists() and (self.overlay.exists() or not self.has_overlay)

    def import_command(self, output: Path) -> Command:
        environment = {**os.environ, **self._contract(), "SQUASH_FILE": str(output)}
        return Command(["bash", str(self.launcher), "import"], environment)

    def overlay_command(self, output: Path) -> Command:
        install = ["python3", "-m", "pip", "install", "--no-deps", "--require-hashes", "--no-cache-dir"]
        install += ["--disable-pip-version-check", "--target", str(output / _PACKAGES), "-r", str(self.overlay_lock)]
        index = {name: os.environ.get(name, value) for name, value in pip_settings().items()}
        links = map(Path, index.get("PIP_FIND_LINKS", os.environ.get("PIP_FIND_LINKS", "")).split())
        mounts = [
            _same_path(path, "ro") for path in (self.overlay_lock, *links) if path.is_absolute() and path.exists()
        ]
        command = ["env", f"HOME={self.home}", *_assignments(variables_of(self.runner)), *install]
        return self._start(command, [*mounts, _same_path(output, "rw")], gpus=False, passed=index)

    def runner_command(
        self, spec: JobSpec, run: Path, code: Path, read_only: Iterable[Path], arguments: Sequence[str]
    ) -> Command:
        own = variables_of(self.runner, spec)
        folders = {"HF_HOME": hf_home()} | compile_folders(Store(run.parent), self.runner, self.name)
        for name in _CACHES:
            if value := os.environ.get(name):
                folders[name] = Path(os.path.expandvars(value)).expanduser().absolute()
        for folder in folders.values():
            make_shared(folder)
        overlay = [] if spec.setting("script") else [self.overlay]
        # The runner sees to it that an image file is still the one that was submitted.
        read_only = [*read_only, *overlay, *model_paths(spec), *([self.squash_file] if self.is_file else [])]
        mounts = [_same_path(path, "ro") for path in read_only]
        mounts += [_same_path(path, "rw") for path in (run, *folders.values())]
        if spec.setting("workspace"):
            (run / RESULTS).mkdir(exist_ok=True)
            mounts.append(Mount(str(run / RESULTS), workspace_in(spec.image)))
        if spec.telemetry.listen not in (None, "none"):
            make_shared(RunFolder(run).targets)
            mounts.append(_same_path(RunFolder(run).targets, "rw"))
        variables = own | folders | {"HOME": self.home, **RUNNER_VARIABLES}
        variables |= {name: os.environ.get(name, "") for name in _OF_ATTEMPT}
        python_path = ":".join(map(str, [code, *(folder / _PACKAGES for folder in overlay)]))
        command = ["sh", "-c", _ENTER, "sh", spec.project_dir, python_path]
        return self._start([*command, *_assignments(variables), "python3", *arguments], mounts, spec.gpus > 0, {})

    def _start(self, command: Sequence[str], mounts: list[Mount], gpus: bool, passed: dict[str, str]) -> Command:
        """Builds the launcher's `start` command. The variables in `passed` go in by name, since they may be secrets."""
        make_folder(self.home, OWNER)
        environment = host_environment(self.runner) | self._contract()
        files = named_files(environment | passed)
        passed = passed | device_variables(gpus) | {name: str(path) for name, path in files.items()}
        mounts = [*(_same_path(path, "ro") for path in files.values()), *mounts, _same_path(self.home, "rw")]
        mounts += [_same_path(path, "rw") for path in amd_devices() if gpus]
        by_target = {mount.target: mount for mount in (*mounts, *map(_configured_mount, self.runner.mounts))}
        by_target |= {mount.target: mount for mount in mounts if mount.source != mount.target}  # the job's /workspace
        environment |= passed
        environment["CONTAINER_RC"] = str(Path(__file__).with_name("no_entrypoint.sh"))
        environment["CONTAINER_ENV"] = " ".join(dict.fromkeys([*passed_variables(self.runner), *passed]))
        environment["CONTAINER_MOUNTS"] = "\n".join(":".join(by_target[target]) for target in sorted(by_target))
        return Command(["bash", str(self.launcher), "start", *command], environment)

    def _contract(self) -> dict[str, str]:
        return {
            NAMED_VARIABLE: " ".join(self.runner.env),
            "IMAGE": self.reference,
            "IMAGE_ARCH": self.runner.arch,
            "SQUASH_FILE": str(self.squash_file),
        }


_OF_ATTEMPT = (NAMED_VARIABLE, CLAIM_VARIABLE, SHARED_NETWORK_VARIABLE)
_CACHES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
# The safe path keeps a project's own files, such as a random.py, from hiding the libraries.
RUNNER_VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}


def model_paths(spec: JobSpec) -> set[Path]:
    """Returns the folders of a local model and teacher, and those that their symbolic links lead to."""
    folders = {folder for folder in (model_folder(spec), teacher_folder(spec)) if folder}
    return folders | {file.resolve().parent for folder in folders for file in folder.iterdir() if file.exists()}


def check_mountable(path: Path) -> None:
    if match := re.search(r"[\s:,\\]", str(path)):
        raise UserError(
            f"{str(path)!r} holds {match[0]!r}, and a container cannot mount such a path. Rename the folder."
        )


def _assignments(variables: Mapping[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]


def _same_path(path: Path, mode: str) -> Mount:
    check_mountable(path)
    return Mount(str(path), str(path), mode)


def _configured_mount(text: str) -> Mount:
    source, *rest = text.split(":")
    return Mount(source, *(rest or [source]))


def enroot_reference(image: ImageRef | Path, digest: str | None) -> str:
    """Writes an image in the one form that every enroot since 3.0.1 reads. Only a dry run lacks the digest."""
    if isinstance(image, Path):
        return f"{image}:{digest}"
    return f"{image.registry}#{image.repository}:{digest or image.tag}"


def needs_overlay(specs: Iterable[JobSpec]) -> bool:
    return not all(spec.setting("script") for spec in specs)


def container_of(store: Store, batch: Batch, image: str) -> Container:
    snapshot = SnapshotFolder(Path(batch.snapshot))
    cache = cache_folder(store, Path(batch.project), batch.runner)
    launcher, has_overlay = snapshot.launcher(batch.runner), needs_overlay(s for s in batch.specs if s.image == image)
    return Container(batch.images[image], batch.runner, launcher, snapshot.overlay_lock(image), cache, has_overlay)
