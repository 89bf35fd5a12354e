"""Gives points their identities and specs."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.config.entry import Entry, Scenario
from rollcall.config.paths import runs_dir
from rollcall.config.project import Project
from rollcall.config.runner import Runner
from rollcall.registry.reference import ImageRef
from rollcall.registry.resolved import Resolved
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.lineage import Link
from rollcall.spec.lookup import Keys, Source, data_paths, setting_of, with_data_sources
from rollcall.spec.reads import content_of, noted_reads
from rollcall.spec.settings import DATA_PLACES, SettingKey
from rollcall.sweep import code
from rollcall.sweep.axes import Settings, flatten
from rollcall.sweep.expand import Point
from rollcall.sweep.fit import Fit, model_config
from rollcall.sweep.identity import CORRECTIONS, PARENT, Identity, request_of
from rollcall.sweep.inferencex import client_files, files_beside
from rollcall.sweep.inputs import Input, Inputs
from rollcall.sweep.select import shown
from rollcall.sweep.sources import held_out_scorer, template_file, user_code
from rollcall.sweep.stages import Stage, named_scenario, points_named, upstream

PROVISIONAL = "-provisional"
# Inputs are looked up from these settings alone, so a new one that names a file or the user's code belongs here.
_NAMING_FILES: tuple[SettingKey, ...] = (
    *("model-revision", "script", "workspace", "chat-template", "tools", "loss", "teacher"),
    *("reward", "rewards", "reward-args", "eval", "environment"),
)
_NAMING_INPUTS = {*_NAMING_FILES, *(place[0] for place in DATA_PLACES)}


class Siblings(list[Settings]):
    """Holds the settings of the selected jobs of one scenario."""

    picked_by: tuple[str, ...] = ()

    @functools.cached_property
    def flat(self) -> dict[int, Settings]:
        """Holds each job's flat settings, by the `id()` of its nested ones."""
        return {id(settings): flatten(settings) for settings in self}

    @functools.cached_property
    def varying(self) -> set[str]:
        first, *others = list(self.flat.values()) or [{}]
        differing = {key for settings in others for key, value in settings.items() if value != first.get(key)}
        if setting_of(first, "workspace") and "spec-decoding" in differing:
            differing.discard("script")  # its name only says the same at length
        differing.update(self.picked_by)
        return {key for key in differing if not key.endswith("additional-settings")}  # too long to show


@dataclass
class Job:
    spec: JobSpec
    identity: Identity
    runner: Runner | None  # None where runners.yaml lacks it, which stops a submission
    image: ImageRef | Path | None  # None where no container is used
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
        return " ".join([f"{key}={text}" for key, text in self.distinction.items()])

    @property
    def title(self) -> str:
        """Names it by its entry, its scenario and its label."""
        return " ".join(filter(None, [self.spec.key, self.spec.name, self.label]))

    @property
    def distinction(self) -> dict[str, str]:
        flat = self.siblings.flat.get(id(self.spec.settings)) or flatten(self.spec.settings)
        varying = self.siblings.varying
        return {key: shown(flat[key]) for key in flat if key in varying}

    @property
    def provisional(self) -> bool:
        return self.id.endswith(PROVISIONAL)

    @property
    def gpu_hours(self) -> float:
        return self.spec.gpus * self.time_limit_minutes / 60

    def going_on(self, link: Link, is_own_work: bool = False, readers: str | int | None = None) -> Job:
        """Gives the job a parent, whose `readers` then limit its own. Work that a run from the start would not have
        done gets an id of its own.
        """
        identity, job_id = self.identity, self.id
        if is_own_work:
            identity = dataclasses.replace(identity, names=identity.names | {PARENT: f"{link.job}@{link.step}"})
            job_id = identity.id + PROVISIONAL * self.provisional
        known = self.spec.provenance | {"identity": identity.fields(), "parent": vars(link), "readers": readers}
        spec = dataclasses.replace(self.spec, id=job_id, provenance=known)
        return dataclasses.replace(self, spec=spec, identity=identity)


def build_jobs(project: Project, points: list[Point], resolved: Resolved, quick: bool = False) -> list[Job]:
    """Builds a job for each point.

    With `quick`, the id of a job whose large model has not been read yet is provisional.
    """
    builder = _Builder(project, resolved, quick)
    try:
        return [builder.job(point) for point in points]
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}), so the job has no id.") from error


class _Shared(NamedTuple):
    """Holds what jobs of one scenario have in common while they name the same inputs."""

    identity: Identity  # without a request
    inputs_json: str
    own_code: Input
    scorer: str
    image: ImageRef | Path | None
    model_revision: str | None
    revisions: dict[Keys, Source]  # to add to each data source on the Hub
    files: tuple[str, ...]
    uncopied: tuple[dict[str, Any], ...]
    origin: str


class _Builder:
    def __init__(self, project: Project, resolved: Resolved, quick: bool) -> None:
        self.project = project
        self.root, self.real_root = project.root, str(project.root.resolve())
        self.project_dir = str(self.root)
        self.inputs = Inputs(self.root, resolved, quick)
        self.kit = code.hash_files(code.kit_files())
        self.overlay = code.hash_files(code.overlay_files(self.root))
        self.last: tuple[object, _Shared] | None = None
        self.stages: dict[tuple[str, str], Stage | None] = {}
        self.siblings: dict[object, Siblings] = defaultdict(Siblings)
        self.config = functools.cache(lambda model: model_config(self.root, model, resolved))
        self.client_files = functools.cache(lambda kind: client_files(project, kind))
        self.files_beside = functools.cache(lambda script: files_beside(project, script))
        self.content_of = functools.cache(lambda name: content_of(self.root, name))

    def job(self, point: Point) -> Job:
        entry, scenario, settings = point.entry, point.scenario, point.settings
        shared, runner = self._shared_by(point), self.project.runners.get(entry.runner)
        request = request_of(scenario.kind, entry.precision, entry.framework, settings)
        base = shared.identity
        identity = Identity(request, base.names, base.inputs, base.files, base.code)
        if stage := self._stage_before(point):
            identity = stage.before(identity)
        suffix, read = "" if all(identity.inputs.values()) else PROVISIONAL, shared.own_code
        files, uncopied = shared.files, shared.uncopied
        if read.files:
            identity = self._with_changed_reads(identity, suffix)
            read = self.inputs.read_files(frozenset(name for name in identity.files if not name.endswith("/")))
            files, uncopied = tuple(dict.fromkeys((*read.copied, *files))), (*read.uncopied, *uncopied)
        if shared.revisions:
            settings = with_data_sources(settings, lambda keys, source: source | shared.revisions.get(keys, {}))
        gate, limit = scenario.mapping.get("gate"), point.time_limit_minutes
        spec = JobSpec(
            id=(identity.id if read.files or stage else identity.id_with(shared.inputs_json)) + suffix,
            key=entry.key,
            scenario=scenario.kind,
            model=entry.model,
            precision=entry.precision,
            framework=entry.framework,
            gpus=point.gpus,
            nodes=point.nodes,
            settings=settings,
            name=base.names["name"],
            runner=entry.runner,
            image=entry.image if "image" in base.names else "",
            image_digest=base.inputs.get("image"),
            model_revision=shared.model_revision,
            project_dir=self.project_dir,
            origin=shared.origin,
            provenance={
                "identity": identity.fields(),
                "corrections": CORRECTIONS,
                "kit": self.kit,
                "reward": shared.own_code.content,
                "eval_reward": shared.scorer,
                "lock": self.overlay,
                "contents": base.inputs,
                "files": list(files),
                "uncopied": list(uncopied),
                "project": self.real_root,
                "model_prefix": entry.mapping.get("model-prefix"),
                "image": entry.image,
                "time_limit_minutes": limit,
                "gate": gate,
                "halving": scenario.halving,
            },
        )
        siblings = self.siblings[scenario]
        siblings.append(point.settings)
        siblings.picked_by = point.picked_by
        fit = None
        if scenario.is_training:
            teacher = self.config(name) if (name := point.setting("teacher")) else None
            fit = Fit.of(self.config(entry.model), runner, point.rl, entry.precision, teacher)
        return Job(spec, identity, runner, shared.image, limit, scenario.after, gate, files, siblings, fit)

    def _stage_before(self, point: Point) -> Stage | None:
        """Returns the stage that a job's `from` names.

        It is None for an unknown name or a cycle, which the rules report.
        """
        if not (name := named_scenario(point.settings)):
            return None
        if (place := (point.entry.key, name)) not in self.stages:
            points = [] if name in upstream(point, name) else points_named(point, name)
            builder = copy.copy(self)
            builder.siblings = defaultdict(Siblings)  # these jobs may not be selected
            parents = [builder.job(each).identity for each in points]
            self.stages[place] = Stage.of(parents, points[0].scenario.halving) if points else None
        return self.stages[place]

    def _shared_by(self, point: Point) -> _Shared:
        """Returns what a job shares with those of its scenario that name the same inputs."""
        naming = {key: point.settings[key] for key in _NAMING_INPUTS.intersection(point.settings)}
        # Neighbouring jobs mostly name the same inputs, so the last answer often holds.
        if self.last is None or self.last[0] != (point.entry, point.scenario, naming):
            self.last = (point.entry, point.scenario, naming), self._look_up(point.entry, point.scenario, naming)
        return self.last[1]

    def _look_up(self, entry: Entry, scenario: Scenario, settings: Settings) -> _Shared:
        contained = self.project.uses_container(entry)
        image, content = self.inputs.image(entry.image) if contained else (None, Input())
        named = self._named_inputs(entry, settings) | (
            {"image": (str(image or entry.image), content)} if contained else {}
        )
        named |= self._workspace_inputs(scenario.kind, settings)
        has_overlay = contained and not setting_of(settings, "script")
        used = {place: each for place, (_, each) in named.items()}
        names = {"key": entry.key, "name": scenario.name, "runner": entry.runner}
        data = {keys: used[".".join(keys)] for keys in data_paths(settings)}
        own_code = self.inputs.user_code(user_code(settings))
        identity = Identity(
            request={},
            names=names | {place: name for place, (name, _) in named.items()},
            inputs={place: each.content for place, each in used.items()},
            files=own_code.files,
            code={"kit": self.kit} | ({"overlay": self.overlay} if has_overlay else {}),
        )
        return _Shared(
            identity=identity,
            inputs_json=identity.inputs_json,
            own_code=own_code,
            scorer=self.inputs.scorer(held_out_scorer(settings), setting_of(settings, "reward-args") or {}),
            image=image,
            model_revision=used["model"].content if used["model"].on_hub else None,
            revisions={keys: {"revision": each.content} for keys, each in data.items() if each.on_hub and each.content},
            files=tuple(dict.fromkeys(name for each in used.values() for name in each.copied)),
            uncopied=tuple(item for each in used.values() for item in each.uncopied),
            origin=str(scenario.place),
        )

    def _named_inputs(self, entry: Entry, settings: Settings) -> dict[str, tuple[str, Input]]:
        model = self.inputs.model(entry.model)
        if model.on_hub and (revision := setting_of(settings, "model-revision")):
            model = Input(revision, on_hub=True)
        named = {"model": (entry.model, model)}
        if teacher := setting_of(settings, "teacher"):
            named["teacher"] = teacher, self.inputs.model(teacher)
        for place, path in data_paths(settings).items():
            named[".".join(place)] = path, self.inputs.data(path)
        for setting, name in (("script", setting_of(settings, "script")), ("chat-template", template_file(settings))):
            if name:
                named[setting] = name, self.inputs.file(name)
        return named

    def _workspace_inputs(self, kind: str, settings: Settings) -> dict[str, tuple[str, Input]]:
        if not (setting_of(settings, "workspace") and (script := setting_of(settings, "script"))):
            return {}
        files = {name: self.inputs.file(name) for name in (*self.client_files(kind), *self.files_beside(script))}
        files |= {name: each._replace(copied=()) for name, each in files.items() if ".git/" in name}
        return {name: (name, each) for name, each in files.items() if each.content}

    def _with_changed_reads(self, identity: Identity, suffix: str) -> Identity:
        """Adds to the identity each file that the job's reward opened when it ran, and that has changed since."""
        while True:
            reads = noted_reads(RunFolder(runs_dir(self.root) / (identity.id + suffix)))
            changed = {name: now for name, then in reads if (now := self.content_of(name)) and now != then}
            if changed.items() <= identity.files.items():
                return identity
            identity = dataclasses.replace(identity, files=identity.files | changed)
