"""Finds things in the settings of a job of any kind: one setting by its checked name, or every data source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rollcall.spec.settings import DATA_PLACES, SettingKey

Keys = tuple[str, ...]  # the way to a nested setting; a list's item has its index as its key
Source = dict[str, Any]


def setting_of(settings: Mapping[str, Any], name: SettingKey) -> Any:
    """Reads a setting, or returns None if the job lacks it. `settings` may be nested or flat.

    Code that knows the job's kind uses the classes of settings.py, which type the value too.
    """
    if name in settings or "." not in name:
        return settings.get(name)
    value: Any = settings
    for key in name.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def data_sources(settings: Mapping[str, Any], places: Sequence[Keys] = DATA_PLACES) -> dict[Keys, Source]:
    """Returns each mapping that names a file or a Hub data set, in the schema's order: training data comes first."""
    return {keys: source for place in places if place[0] in settings for keys, source in _walk(settings, place, ())}


def data_paths(settings: Mapping[str, Any]) -> dict[Keys, str]:
    return {keys: source["path"] for keys, source in data_sources(settings).items()}


def rewards_by_place(settings: Mapping[str, Any]) -> dict[Keys, str]:
    """Returns every reward of a job: training's first, then those that a mix or an evaluation has for itself."""
    mix = enumerate(setting_of(settings, "data.mix") or ())
    owners: dict[Keys, Mapping[str, Any]] = {(): settings, ("eval",): setting_of(settings, "eval") or {}}
    owners |= {("data", "mix", str(number)): source for number, source in mix}
    owners |= {("eval", "sets", name): own for name, own in (setting_of(settings, "eval.sets") or {}).items()}
    weighted: dict[Keys, str] = {("rewards", name): name for name in setting_of(settings, "rewards") or ()}
    return weighted | {(*keys, "reward"): owner["reward"] for keys, owner in owners.items() if "reward" in owner}


def reward_names(settings: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(rewards_by_place(settings).values()))


def planned_steps(settings: Mapping[str, Any]) -> int | None:
    """Returns a job's number of steps, or None where `epochs` leaves it to the size of the data."""
    return None if setting_of(settings, "epochs") else setting_of(settings, "steps")


def with_data_sources(
    settings: dict[str, Any], change: Callable[[Keys, Source], Source], places: Sequence[Keys] = DATA_PLACES
) -> dict[str, Any]:
    """Returns the settings with each data source replaced by what `change` makes of it. It alters no argument."""
    for keys, source in reversed(data_sources(settings, places).items()):
        settings = _replaced(settings, keys, change(keys, source))
    return settings


def _walk(value: Any, place: Keys, keys: Keys) -> Iterator[tuple[Keys, Source]]:
    if not place:
        if isinstance(value, dict) and value.get("path"):
            yield keys, value
    elif place[0] == "*" and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, place[1:], (*keys, str(key)))
    elif isinstance(value, dict) and place[0] in value:
        yield from _walk(value[place[0]], place[1:], (*keys, place[0]))


def _replaced(value: Any, keys: Keys, new: Source) -> Any:
    if not keys:
        return new
    key, copy = int(keys[0]) if isinstance(value, list) else keys[0], value.copy()
    copy[key] = _replaced(value[key], keys[1:], new)
    return copy
