"""Gives points their identities and specs."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from rollcall.config.paths import runs_dir
from rollcall.config.project import Project
from rollcall.config.runner import Runner
from rollcall.registry.reference import ImageRef
from rollcall.registry.resolved import Resolved
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.lookup import Source, data_paths, with_data_sources
from rollcall.spec.reads import content_of, noted_reads
from rollcall.sweep import code
from rollcall.sweep.axes import Settings, flatten
from rollcall.sweep.expand import Point
from rollcall.sweep.faults import FAULTS
from rollcall.sweep.fit import Fit, model_config
from rollcall.sweep.identity import Identity, request_of
from rollcall.sweep.inputs import Input, Inputs
from rollcall.sweep.select import shown
from rollcall.sweep.sources import held_out_scorer, template_file, user_code

PROVISIONAL = "-provisional"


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
    identity: Identity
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
        """Shows the settings that tell it from the other jobs of its scenario."""
        return " ".join(f"{key}={text}" for key, text in self.distinction.items())

    @property
    def distinction(self) -> dict[str, str]:
        return {key: shown(value) for key, value in flatten(self.spec.settings).items() if key in self.siblings.varying}

    @property
    def provisional(self) -> bool:
        return self.id.endswith(PROVISIONAL)

    @property
    def gpu_hours(self) -> float:
        return self.spec.gpus * self.time_limit_minutes / 60


def build_jobs(project: Project, points: list[Point], resolved: Resolved, quick: bool = False) -> list[Job]:
    """With `quick`, the id of a job whose large model has not been read yet is provisional."""
    builder = _Builder(project, resolved, quick)
    try:
        return [builder.job(point) for point in points]
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}), so the job has no id.") from error


class _Builder:
    def __init__(self, project: Project, resolved: Resolved, quick: bool) -> None:
        self.project = project
        self.root, self.real_root = project.root, str(project.root.resolve())
        self.inputs = Inputs(self.root, resolved, quick)
        self.kit = code.hash_files(code.kit_files())
        self.overlay = code.hash_files(code.overlay_files(self.root))
        self.siblings: dict[object, Siblings] = defaultdict(Siblings)
        self.config = functools.cache(lambda model: model_config(self.root, model, resolved))
        self.content_of = functools.cache(lambda name: content_of(self.root, name))

    def job(self, point: Point) -> Job:
        entry, scenario, settings = point.entry, point.scenario, point.settings
        runner = self.project.runners.get(entry.runner)
        contained = self.project.uses_container(entry)
        image, digest = self.inputs.image(entry.image) if contained else (None, None)
        named = self._named_inputs(point) | ({"image": (str(image or entry.image), Input(digest))} if contained else {})
        contents = {place: each.content for place, (_, each) in named.items()}
        names = {"key": entry.key, "name": scenario.name, "runner": entry.runner}
        names |= {place: name for place, (name, _) in named.items()}
        own_code = self.inputs.user_code(user_code(settings))
        request = request_of(scenario.kind, entry.precision, entry.framework, settings)
        ours = {"kit": self.kit} | ({"overlay": self.overlay} if contained else {})
        identity = Identity(request, names, contents, own_code.files, ours)
        suffix = "" if all(contents.values()) else PROVISIONAL
        read = own_code
        if own_code.files:
            identity = self._with_changed_reads(identity, suffix)
            read = self.inputs.read_files(frozenset(name for name in identity.files if not name.endswith("/")))
        used = [read, *(each for _, each in named.values())]
        files = tuple(dict.fromkeys(name for each in used for name in each.copied))
        settings = with_data_sources(settings, lambda keys, source: _pinned(source, named[".".join(keys)][1]))
        spec = JobSpec(
            id=identity.id + suffix,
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
            model_revision=contents["model"] if named["model"][1].on_hub else None,
            project_dir=str(self.root),
            origin=str(scenario.place),
            provenance={
                "identity": identity.fields(),
                "corrections": len(FAULTS),
                "kit": self.kit,
                "reward": own_code.content,
                "eval_reward": self.inputs.scorer(held_out_scorer(settings)),
                "lock": self.overlay,
                "contents": contents,
                "files": list(files),
                "uncopied": [item for each in used for item in each.uncopied],
                "project": self.real_root,
                "model_prefix": entry.mapping.get("model-prefix"),
                "image": entry.image,
                "time_limit_minutes": point.time_limit_minutes,
                "gate": scenario.mapping.get("gate"),
            },
        )
        gate, siblings = scenario.mapping.get("gate"), self.siblings[scenario]
        siblings.append(point.settings)
        siblings.picked_by = point.picked_by
        fit = Fit.of(self.config(entry.model), runner, point.rl, entry.precision) if scenario.kind == "rl" else None
        limit = point.time_limit_minutes
        return Job(spec, identity, runner, image, limit, scenario.after, gate, files, siblings, fit)

    def _named_inputs(self, point: Point) -> dict[str, tuple[str, Input]]:
        settings, model = point.settings, self.inputs.model(point.entry.model)
        if model.on_hub and (revision := point.setting("model-revision")):
            model = Input(revision, on_hub=True)
        named = {"model": (point.entry.model, model)}
        for place, path in data_paths(settings).items():
            named[".".join(place)] = path, self.inputs.data(path)
        for setting, name in (("script", point.setting("script")), ("chat-template", template_file(settings))):
            if name:
                named[setting] = name, self.inputs.file(name)
        return named

    def _with_changed_reads(self, identity: Identity, suffix: str) -> Identity:
        """Where the job has run, and a file that its reward opened has changed since, that file joins the identity."""
        while True:
            reads = noted_reads(RunFolder(runs_dir(self.root) / (identity.id + suffix)))
            changed = {name: now for name, then in reads if (now := self.content_of(name)) and now != then}
            if changed.items() <= identity.files.items():
                return identity
            identity = dataclasses.replace(identity, files=identity.files | changed)


def _pinned(source: Source, data: Input) -> Source:
    return source | {"revision": data.content} if data.on_hub and data.content else source
