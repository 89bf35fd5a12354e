"""Gives the shape of a stored JobSpec, as far as commands rely on it. Release 0.1's have fewer fields."""

from __future__ import annotations

from typing import Any

from rollcall.spec.settings import RlSettings
from rollcall.spec.shapes import COUNT, NAME, Shape, by_name, has_shape, or_null
from rollcall.spec.typed import Typed

_LINK_FIELDS = {"how": str, "job": str, "step?": or_null(COUNT), "changes?": [str], "settings?": [str]}
_IDENTITY = {
    "request": {"scenario": str},
    "names": lambda names: has_shape(names, by_name(str)) and {"key", "name", "runner"} <= names.keys(),
    "inputs": by_name(str | None),
    "files": by_name(str),
    "code": by_name(str),
    "version": int,
}


def _only(shape: dict[str, Any], *further: str) -> Shape:
    """Describes an object that becomes a dataclass, and so can have no other keys."""
    known = {*(key.removesuffix("?") for key in shape), *further}
    return lambda value: has_shape(value, shape) and value.keys() <= known


def _groups_of(kind: type[Typed]) -> dict[str, Shape]:
    """Describes the settings that hold further settings, without which no typed view of the others can be made."""

    def one_or_several(shape: Shape) -> Shape:
        return lambda value: has_shape(value, [shape] if isinstance(value, list) else shape)

    nested = {f"{key}?": one_or_several(_groups_of(inner)) for key, inner in kind.nested.items()}
    return nested | {f"{key}?": by_name(_groups_of(inner)) for key, inner in kind.named.items()}


_LINK = _only(_LINK_FIELDS, "keeps_evaluations")
SPEC_SHAPE = {
    "id": NAME,
    **dict.fromkeys(("key", "scenario", "model", "precision", "framework"), str),
    **dict.fromkeys(("name?", "runner?", "image?", "project_dir?", "origin?"), str),
    **dict.fromkeys(("image_digest?", "model_revision?"), str | None),
    "gpus": COUNT,
    "nodes": COUNT,
    "settings": _groups_of(RlSettings) | {"steps?": COUNT, "seed?": int},
    "monitoring?": dict,
    "provenance?": {
        "identity?": _only(_IDENTITY),
        "parent?": or_null(_LINK),
        "lineage?": [_LINK],
        "paths?": by_name(str),
        "contents?": by_name(str | None),
        "files?": [str],
        "uncopied?": [{"stamp": str | None}],
        "runner?": {"env?": [str]},
        "readers?": str | int | None,
        "corrections?": COUNT,
    },
}
