"""Gives points their ids and specs. A job's id is a hash of all that can change its result."""

from __future__ import annotations

import functools
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollcall.config.project import Project
from rollcall.config.runner import Runner
from rollcall.registry.reference import ImageRef, InvalidImageError, parse_image
from rollcall.registry.resolved import Resolved
from rollcall.spec import JobSpec, UserError
from rollcall.sweep import code
from rollcall.sweep.axes import Settings, flatten, merge
from rollcall.sweep.expand import Point
from rollcall.sweep.fit import Fit, model_config
from rollcall.sweep.select import shown
from rollcall.sweep.sources import (
    data_sources,
    held_out_scorer,
    hub_dataset,
    hub_model,
    local_path,
    template_file,
    user_code,
)

PROVISIONAL = "-provisional"

_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Siblings(list[Settings]):
    """The settings of the selected jobs of one scenario."""

    picked_by: tuple[str, ...] = ()

    @functools.cached_property
    def varying(self) -> set[str]:
        flat = [flatten(settings) for settings in self]
        differing = {key for settings in flat for key in settings if settings[key] != flat[0].get(key)}
        differing.update(self.picked_by)
        return {key for key in differing if not key.endswith("additional-settings")}  # too long to show


@dataclass(frozen=True)
class Job:
    spec: JobSpec
    inputs_id: str  # as `id`, without any code: two jobs that share it differ by code alone
    runner: Runner | None  # None where runners.yaml lacks it, which stops a submission
    image: ImageRef | None  # None where no container is used
    time_limit_minutes: int
    after: str | None
    gate: dict[str, Any] | None
    files: tuple[str, ...]  # the project's files that the id covers
    siblings: Siblings = field(repr=False, compare=False)
    fit: Fit | None = field(default=None, repr=False, compare=False)  # None where no estimate can be made

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def label(self) -> str:
        """The settings that tell it from the other jobs of its scenario."""
        settings = flatten(self.spec.settings).items()
        return " ".join(f"{key}={shown(value)}" for key, value in settings if key in self.siblings.varying)

    @property
    def provisional(self) -> bool:
        return self.id.endswith(PROVISIONAL)

    @property
    def gpu_hours(self) -> float:
        return self.spec.gpus * self.time_limit_minutes / 60


def build_jobs(project: Project, points: list[Point], resolved: Resolved) -> list[Job]:
    builder = _Builder(project, resolved)
    try:
        return [builder.job(point) for point in points]
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}), so the job has no id.") from error


class _Builder:
    """Each file is read once, however many jobs use it."""

    def __init__(self, project: Project, resolved: Resolved) -> None:
        self.project = project
        self.root = project.root
        self.resolved = resolved
        self.kit = code.hash_files(code.kit_files())
        self.overlay = code.hash_files(code.overlay_files(self.root))
        self.siblings: dict[object, Siblings] = defaultdict(Siblings)
        self.image = functools.cache(self._image)
        self.model = functools.cache(self._model)
        self.config = functools.cache(lambda model: model_config(self.root, model, resolved))
        self.data = functools.cache(self._data)
        self.file = functools.cache(self._file)
        self.reward = functools.cache(self._reward)
        self.scorer = functools.cache(lambda names: _hash(_canonical_json([names, self.reward(names)[0]])))

    def job(self, point: Point) -> Job:
        entry, scenario, settings = point.entry, point.scenario, point.settings
        runner = self.project.runners.get(entry.runner)
        contained = self.project.uses_container(entry)
        image, digest = self.image(entry.image) if contained else (None, None)
        revision, weights = self.model(entry.model)
        revision = revision if weights else settings.get("model-revision", revision)
        contents = {"model": revision or weights} | ({"image": digest} if contained else {})
        reward_hash, files = self.reward(user_code(settings))
        if script := settings.get("script"):
            contents["script"], files = self.file(script)
        if template := template_file(settings):
            contents["chat-template"], template_files = self.file(template)
            files += template_files
        for place, path in data_sources(settings).items():
            data_revision, data_hash, data_files = self.data(path)
            contents[".".join(place)] = data_revision or data_hash
            files += tuple(name for name in data_files if name not in files)
            if data_revision:
                settings = merge(settings, _nested((*place, "revision"), data_revision))
        names = [entry.key, scenario.kind, scenario.name, entry.model, entry.precision, entry.framework, entry.runner]
        unpinned = str(image or entry.image) if contained and not digest else None
        inputs_id = _hash(_canonical_json([names, settings, contents, unpinned]))
        job_id = _hash(f"{inputs_id} {self.kit} {self.overlay if contained else ''} {reward_hash}")
        spec = JobSpec(
            id=job_id if all(contents.values()) else job_id + PROVISIONAL,
            key=entry.key,
            scenario=scenario.kind,
            model=entry.model,
            precision=entry.precision,
            framework=entry.framework,
            gpus=point.gpus,
            nodes=point.nodes,
            settings=settings,
            name=scenario.name,
            runner=entry.runner,
            image=entry.image if contained else "",
            image_digest=digest,
            model_revision=revision,
            project_dir=str(self.root),
            origin=str(scenario.place),
            provenance={
                "kit": self.kit,
                "reward": reward_hash,
                "eval_reward": self.scorer(held_out_scorer(settings)),
                "lock": self.overlay,
                "contents": contents,
                "files": list(files),
                "model_prefix": entry.mapping.get("model-prefix"),
                "image": entry.image,
                "time_limit_minutes": point.time_limit_minutes,
                "gate": scenario.mapping.get("gate"),
            },
        )
        gate, siblings = scenario.mapping.get("gate"), self.siblings[scenario]
        siblings.append(point.settings)
        siblings.picked_by = point.picked_by
        fit = Fit.of(self.config(entry.model), runner, settings, entry.precision) if scenario.kind == "rl" else None
        limit = point.time_limit_minutes
        return Job(spec, inputs_id, runner, image, limit, scenario.after, gate, files, siblings, fit)

    def _image(self, text: str) -> tuple[ImageRef | None, str | None]:
        try:
            image = parse_image(text)
        except InvalidImageError:  # the image-public rule reports it
            return None, None
        return image, self.resolved.digest(image)

    def _model(self, model: str) -> tuple[str | None, str | None]:
        """A Hub model's revision, or a folder's fingerprint."""
        if repo := hub_model(self.root, model):
            return self.resolved.revision(repo), None
        folder = local_path(self.root, model)
        return None, code.hash_checkpoint(folder) if folder.is_dir() else None

    def _data(self, path: str) -> tuple[str | None, str | None, tuple[str, ...]]:
        """A Hub data set's revision, or a file's hash and, if it is in the project, its path."""
        if repo := hub_dataset(self.root, path):
            return self.resolved.revision(repo), None, ()
        return None, *self.file(path)

    def _file(self, path: str) -> tuple[str | None, tuple[str, ...]]:
        file = local_path(self.root, path)
        if not file.is_file():
            return None, ()
        inside = not Path(path).is_absolute() and not path.startswith("~") and ".." not in Path(path).parts
        return code.hash_files({"": file}), (Path(path).as_posix(),) if inside else ()

    def _reward(self, names: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
        files = {place: file for name in names for place, file in code.reward_files(self.root, name).items()}
        return code.hash_files(files), tuple(sorted(files))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _nested(keys: tuple[str, ...], value: str) -> Any:
    return {keys[0]: _nested(keys[1:], value)} if keys else value
