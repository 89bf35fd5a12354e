"""Turns a run's bundle back into a project whose one job is that run's."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import yaml

from rollcall.config.entry import ENTRY_AXES
from rollcall.config.schema import fixed_settings
from rollcall.fit.data_files import data_files
from rollcall.registry.reference import IMAGE_FILES
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.lineage import lineage_of
from rollcall.spec.lookup import Keys, Source, with_data_sources
from rollcall.spec.settings import RunnerSettings
from rollcall.sweep.readers import make_folder, readers_of
from rollcall.sweep.sources import local_path


def unpack(root: Path, project: Path) -> list[str]:
    """Returns what the job needs that the bundle does not hold."""
    folder = RunFolder(root)
    if not folder.spec.exists():
        raise UserError(f"{root} is no run folder, so it has no job to unpack.")
    spec = JobSpec.read(folder.spec)
    known = spec.provenance
    if not spec.is_training or not {"runner", "model_prefix", "paths"} <= known.keys():
        raise UserError(f"{root}: only an `rl` or `sft` job that `rollcall submit` or `run` started can be unpacked.")
    if project.exists() and any(project.iterdir()):
        raise UserError(f"{project} is not empty. Name a new folder.")
    if project.resolve().is_relative_to(root.resolve()):
        raise UserError(f"{project} is inside the bundle, which would then no longer verify. Name another folder.")

    make_folder(project, readers_of([folder.spec, *folder.inputs.rglob("*")], beside=project))
    if folder.inputs.is_dir():
        shutil.copytree(folder.inputs, project, symlinks=True, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (project / "configs").mkdir(exist_ok=True)
    files = {"job-master.yaml": {spec.key: _entry(spec)}, "runners.yaml": {"runners": {spec.runner: known["runner"]}}}
    for name, content in files.items():
        with (project / "configs" / name).open("x", encoding="utf-8") as file:
            yaml.safe_dump(content, file, sort_keys=False, allow_unicode=True)
    return _needs(spec, project)


def _entry(spec: JobSpec) -> dict[str, Any]:
    def as_written(keys: Keys, source: Source) -> Source:
        """Returns a data source with the path that the user wrote, since the spec's may point into a snapshot."""
        unpinned = {key: value for key, value in source.items() if key != "revision"}
        return unpinned | {"path": known["paths"][".".join(keys)]}

    known = spec.provenance
    implied = {*ENTRY_AXES, *fixed_settings(spec.scenario), *["global-batch-size"] * (spec.scenario == "sft")}
    settings = {name: value for name, value in spec.settings.items() if name not in implied}
    settings = with_data_sources(settings, as_written)
    if template := known.get("identity", {}).get("names", {}).get("chat-template"):
        settings["chat-template"] = template
    if teacher := known["paths"].get("teacher"):
        settings["teacher"] = teacher
    image = known["image"]
    if spec.image_digest and "@" not in image and not image.endswith(IMAGE_FILES):
        image += f"@{spec.image_digest}"
    scenario = {"name": spec.name} if spec.name else {}
    return {
        "image": image,
        "model": known["paths"]["model"],
        "model-prefix": known["model_prefix"],
        "runner": spec.runner,
        "precision": spec.precision,
        "framework": spec.framework,
        "multinode": spec.nodes > 1,
        "scenarios": {
            spec.scenario: [scenario | {"time-limit": known["time_limit_minutes"], "search-space": [settings]}]
        },
    }


def _needs(spec: JobSpec, project: Path) -> list[str]:
    known = spec.provenance
    needs = [f"the file {name}" for name in known["files"] if not (project / name).exists()]
    for name, path in known["paths"].items():
        content = known["contents"].get(name)
        if content and len(content) == 40:  # a commit of the Hub's; files have longer hashes
            needs.append(f"{path} at revision {content} (`submit` takes the Hub's newest)")
        elif path not in known["files"] and not ((place := local_path(project, path)).exists() or data_files(place)):
            needs.append(f"the {name} {path}")
    if (launcher := RunnerSettings(known["runner"]).launcher).endswith(".sh"):
        needs.append(f"the site's launcher {launcher}")
    return needs + [f"its parent (the job {link.text})" for link in lineage_of(spec) if link.how != "extended"]
