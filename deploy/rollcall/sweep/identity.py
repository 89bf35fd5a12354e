"""A job's identity is all that can change its result, as fields that can be compared. Its id is their hash."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from typing import Any

from rollcall.config.entry import ENTRY_AXES, INFERENCEX_KINDS
from rollcall.config.schema import Schema, declared_settings, row_schema
from rollcall.registry.reference import parse_image
from rollcall.spec import JobSpec
from rollcall.spec.fingerprints import canonical_json, hash_of_json
from rollcall.spec.lookup import Keys, Source, setting_of, with_data_sources
from rollcall.sweep.axes import Settings, flatten, merge

IDENTITY_VERSION = 1
CORRECTIONS = 19  # the rows of `faults.FAULTS`, which a test compares; importing that table would slow `plan`
PARENT = "parent"  # among the `names` of a job that was continued across an edit, and so is no run from the start
WORK_PREFIX = f"v{IDENTITY_VERSION}-"

# A setting counts as absent at its default, or at the value given here: that which means what jobs did before it
# existed. Whoever changes a default adds the former one here.
_OLD_BEHAVIOUR: dict[str, Settings] = {
    "rl": {
        "chat-template-kwargs": {},
        "reward-args": {},
        "loss-args": {},
        "environment": {"args": {}},
        "data": {"long-prompts": "drop"},
        "eval": {"top-p": 1.0, "top-k": 0, "bad-words": [], "trained-problems": "allow"},
    },
    "sft": {"chat-template-kwargs": {}, "data": {"long-prompts": "drop"}, "eval": {"trained-problems": "allow"}},
    **dict.fromkeys(INFERENCEX_KINDS, {"workspace": False}),  # noqa: RUF024 (it is never changed)
}
_NAMING_AN_INPUT = frozenset(("path", "revision", "script", "chat-template", "teacher"))  # see `names` and `inputs`


@dataclass
class Identity:
    request: dict[str, Any]  # the scenario's kind, the precision, the framework and the settings
    names: dict[str, str]  # of the entry, the scenario, the runner and each of `inputs`
    inputs: dict[str, str | None]  # the hash, revision or digest of the model, the data, ...; None while unknown
    files: dict[str, str]  # the hash of each file of the reward and the environment
    code: dict[str, str]  # Rollcall's own, and the overlay's lock
    version: int = IDENTITY_VERSION

    @classmethod
    def of(cls, spec: JobSpec) -> Identity:
        """Returns a stored job's identity.

        A job of release 0.1 gets version 0, whose `inputs` are former fingerprints and whose `files` are not listed.
        """
        known = spec.provenance
        if "identity" in known:
            return cls(**known["identity"])
        names = {"key": spec.key, "name": spec.name, "runner": spec.runner, **known.get("paths", {})}
        names |= {"script": script} if (script := spec.setting("script")) else {}
        names |= {"image": str(parse_image(spec.image))} if spec.image else {}
        code = {"kit": known.get("kit", "")} | ({"overlay": known.get("lock", "")} if spec.image else {})
        request = request_of(spec.scenario, spec.precision, spec.framework, spec.settings)
        return cls(request, names, known.get("contents", {}), {}, code, version=0)

    @functools.cached_property
    def work(self) -> str:
        """Returns a hash that jobs share if they ask for the same work, whatever their inputs are called or hold."""
        return WORK_PREFIX + hash_of_json(self.request)[:20]

    @property
    def id(self) -> str:
        return self.id_with(self.inputs_json)

    @property
    def inputs_json(self) -> str:
        """Gives all but the request as JSON. Jobs with the same inputs can share it, which makes `plan` faster."""
        names = self.names | {"image": ""} if self.inputs.get("image") else self.names  # however it is spelt
        return canonical_json([names, self.inputs, self.files, self.code])

    def id_with(self, inputs_json: str) -> str:
        """Hashes the JSON list of `work` and the inputs."""
        return hashlib.sha256(f'["{self.work}",{inputs_json[1:]}'.encode()).hexdigest()[:12]

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def as_written(spec: JobSpec) -> dict[str, str]:
    """Returns the job's `model` and `image` as its config wrote them, in a row or in the entry."""
    known = spec.provenance
    names = known["identity"]["names"] if "identity" in known else known.get("paths", {})
    return {"model": names.get("model", spec.model), "image": known.get("image", spec.image)}


def request_of(kind: str, precision: str, framework: str, settings: Settings) -> dict[str, Any]:
    stated = _without(settings, _absent_values(kind, bool(setting_of(settings, "prefill"))))
    if "data" in stated or "eval" in stated:
        stated = with_data_sources(stated, _without_names)  # those in a mix or a named set still have theirs
    for name in ENTRY_AXES:  # see `names` and `inputs`
        stated.pop(name, None)
    if setting_of(settings, "epochs") and (steps := setting_of(settings, "steps")):
        stated["steps"] = steps  # it is then a limit, even at its default
    if setting_of(settings, "chat-template") == "none":
        stated["chat-template"] = "none"
    return {"scenario": kind, "precision": precision, "framework": framework, "settings": stated}


@functools.cache
def implied_settings(kind: str) -> Settings:
    """Returns the flat values that an `rl`, `sft` or `replay` job has, in effect, for the settings that it lacks."""
    flat = flatten(_absent_values(kind, False)) if kind in ("rl", "sft", "replay") else {}
    return {name: value for name, value in flat.items() if value is not _ANY and _OPTIONAL not in name}


_ANY = object()
_OPTIONAL = "(optional)"  # marks a mapping that means something by being there


def _without_names(_: Keys, source: Source) -> Source:
    return {key: value for key, value in source.items() if key not in _NAMING_AN_INPUT}


def _without(settings: Settings, absent: Settings) -> Settings:
    kept = {}
    for key, value in settings.items():
        usual = absent.get(key)
        if type(usual) is dict and usual:
            if (rest := _without(value, usual)) or _OPTIONAL in usual:
                kept[key] = rest
        elif value != usual and usual is not _ANY:
            kept[key] = value
    return kept


@functools.cache
def _absent_values(kind: str, multinode: bool) -> Settings:
    def defaults(properties: dict[str, Schema]) -> Settings:
        values = dict.fromkeys(_NAMING_AN_INPUT, _ANY)
        for key, schema in properties.items():
            if "properties" in schema:
                values[key] = defaults(schema["properties"]) | ({} if "default" in schema else {_OPTIONAL: True})
            elif "default" in schema:
                values[key] = schema["default"]
        return values

    former: Settings = _OLD_BEHAVIOUR.get(kind, {}) | {"variables": {}}
    return dict(merge(defaults(declared_settings(kind, multinode)), former, row_schema(kind)))
