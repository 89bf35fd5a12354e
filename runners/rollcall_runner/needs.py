"""Finds the packages, programs and GPUs that a job needs and will lack. It imports none of those packages."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from rollcall.fit.dynamo_limits import DYNAMO
from rollcall.fit.user_imports import outside_imports
from rollcall.fit.user_modules import from_disk
from rollcall.spec import JobSpec, UserError
from rollcall.spec.lookup import reward_names
from rollcall.spec.pins import pins_in
from rollcall.spec.releases import release_of_image
from rollcall.spec.settings import RunnerSettings
from rollcall.spec.text import decode
from rollcall_runner.bench.script_workspace import NO_BUBBLEWRAP
from rollcall_runner.runtime.installing import install_command
from rollcall_runner.tasks.rewards.sandbox import check_sandbox

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's
_OFFICIAL_IMAGE = "vllm/vllm-openai"


def unmet_needs(spec: JobSpec) -> Iterator[str]:
    """Yields what a job will lack.

    Call it in the Python that submits the job, which also runs one without a container.
    """
    if (
        spec.gpus
        and (runner := spec.provenance.get("runner"))
        and RunnerSettings(runner).executor == "local"
        and not _has_gpu()
    ):
        yield f"the job needs a GPU, but its runner `{spec.runner}` is this machine, without one. Use another runner."
    if not spec.setting("script"):
        yield from _missing_in_image(spec) if spec.image else _missing_here(spec)
    if not spec.image:  # an image is tried as its job starts
        if spec.setting("workspace") and not shutil.which("bwrap"):
            yield NO_BUBBLEWRAP
        if "python-tests" in reward_names(spec.settings) and (lack := _lack_of_sandbox()):
            yield lack


def _missing_here(spec: JobSpec) -> Iterator[str]:
    rollout = spec.rl.rollout if spec.is_training else None
    lacks = f"the job runs with this Python ({sys.executable}), which lacks"
    needed = ("torch", "transformers", "megatron") if spec.is_training else ("transformers", "prometheus_client")
    if absent := next((name for name in needed if not _is_installed(name)), None):
        too_old = " in a new environment, with Python 3.12 or later" if sys.version_info < (3, 12) else ""
        yield f"{lacks} {absent}. Install Rollcall's `train` extra{too_old}: {install_command('train')}"
    if (not rollout or rollout.engine == "vllm") and "ROLLCALL_VLLM_PYTHON" not in os.environ:
        without = "" if spec.gpus or not rollout else " Without a GPU, set `rollout: {engine: embedded}`. With one:"
        if not _is_installed("vllm"):
            yield f"{lacks} vLLM.{without} Install Rollcall's `vllm` extra: {install_command('train,vllm')}"
        if spec.framework == DYNAMO and not _is_installed("dynamo"):
            yield f"{lacks} Dynamo. Install `ai-dynamo`."
    if (router := _router(spec)) and not _is_installed(router.replace("-", "_")):
        yield f"{lacks} the router. Install `{router}`."
    if "reasoning-gym" in reward_names(spec.settings) and not _is_installed("reasoning_gym"):
        yield f"{lacks} reasoning-gym. Install Rollcall's `gym` extra: {install_command('gym')}"
    others = spec.setting("environment.class"), spec.setting("tools"), spec.setting("loss")
    for name in filter(None, (*reward_names(spec.settings), *others)):
        for place, module in _imports_from_outside(name, Path(spec.project_dir)) if ":" in name else ():
            if not _is_installed(module):
                yield f"{place} imports `{module}`, but {lacks} it. Install it."


def _missing_in_image(spec: JobSpec) -> Iterator[str]:
    """Yields the packages that both the overlay and vLLM's own image lack. What other images hold is unknown."""
    if spec.image.removeprefix("docker.io/").partition(":")[0] != _OFFICIAL_IMAGE:
        return
    name = f"images/{release_of_image(spec.image).overlay}"
    lock = Path(spec.project_dir, name)
    wanted = ["smg"] if _router(spec) == "smg" else []
    wanted += ["reasoning-gym"] if "reasoning-gym" in reward_names(spec.settings) else []
    if spec.framework == DYNAMO and spec.scenario != "sft" and "ROLLCALL_VLLM_PYTHON" not in os.environ:
        wanted += ["ai-dynamo"] if lock.is_file() or not release_of_image(spec.image).has_dynamo else []
    locked = pins_in(decode(lock.read_bytes())) if wanted and lock.is_file() else {}
    for package in wanted:
        if package not in locked:
            yield f"neither the image nor the overlay has `{package}`. Run `rollcall images add {package}`."


def _router(spec: JobSpec) -> str | None:
    """Names the router's package, if the job starts one with this Python."""
    if "ROLLCALL_ROUTER_PYTHON" in os.environ:
        return None
    if spec.scenario == "rl":
        return None if spec.rl.rollout.router == "direct" else spec.rl.rollout.router_program
    return "vllm-router" if spec.scenario == "replay" and spec.replay.router != "direct" else None


@functools.cache
def _imports_from_outside(name: str, project: Path) -> list[tuple[str, str]]:
    found = dict.fromkeys(outside_imports(name, project, from_disk, Path.is_dir))
    return [(f"{path}:{line}", module) for path, line, module in found]


@functools.cache
def _is_installed(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


@functools.cache
def _lack_of_sandbox() -> str | None:
    try:
        check_sandbox()
    except UserError as error:
        return str(error)
    return None


@functools.cache
def _has_gpu() -> bool:
    return any(Path(device).exists() for device in _GPU_DEVICES) or shutil.which("nvidia-smi") is not None
