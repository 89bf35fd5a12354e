"""Finds a job's model on the host."""

from __future__ import annotations

from pathlib import Path

from rollcall.registry.resolved import HubRepo
from rollcall.spec import JobSpec


def model_folder(spec: JobSpec) -> Path | None:
    return _folder(spec, spec.model)


def teacher_folder(spec: JobSpec) -> Path | None:
    return _folder(spec, name) if (name := spec.setting("teacher")) else None


def _folder(spec: JobSpec, name: str) -> Path | None:
    folder = Path(spec.project_dir) / Path(name).expanduser()
    return folder.resolve() if folder.is_dir() else None


def weight_bytes(spec: JobSpec) -> int:
    """Returns the size of the model's weights, in its folder or in the Hub's cache."""
    own = model_folder(spec)
    folders = [own] if own else HubRepo("model", spec.model).cache_folder.glob("snapshots/*")
    sizes = (sum(file.stat().st_size for file in each.glob("*.safetensors") if file.exists()) for each in folders)
    return max(sizes, default=0)
