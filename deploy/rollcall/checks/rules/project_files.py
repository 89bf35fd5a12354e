"""The data files, rewards and environments that entries name are in the project, and can be called as they will be."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem
from rollcall.fit.data_files import meant_file, names_a_file
from rollcall.sweep.expand import Point
from rollcall.sweep.sources import data_sources

SEVERITY = BLOCKING
WHY = "`submit` would refuse the job, perhaps when someone else needs it."


def check(context: Context) -> Iterator[Problem]:
    firsts = {named: point for point in reversed(context.points) for named in _named_by(point)}
    for (setting, name), point in firsts.items():
        judge = _data_file if setting[-1] == "path" else _module
        yield from judge(context, setting[0], name, point.place_of(*setting))


def _named_by(point: Point) -> Iterator[tuple[tuple[str, ...], str]]:
    settings = point.settings
    if "data" in settings:
        yield from (((*setting, "path"), path) for setting, path in data_sources(settings).items())
    if ":" in settings.get("reward", ""):
        yield ("reward",), settings["reward"]
    if "class" in settings.get("environment", ()):
        yield ("environment", "class"), settings["environment"]["class"]


def _data_file(context: Context, _: str, path: str, place: Place) -> Iterator[Problem]:
    """Data is often not committed, and a path outside the project may exist only on the cluster."""
    if path.startswith(("/", "~", "..")) or os.path.exists(context.project.root / path):  # noqa: PTH110 (never raises)
        return
    near = meant_file(context.project.root / path)
    if near or names_a_file(path):
        meant = Path(path).with_name(near).as_posix() if near else None
        fix = f"Did you mean `{meant}`?" if meant else "Correct the path, which starts at the project's root."
        yield Problem(place, f"the project has no file `{path}`.", fix, meant, WARNING)


def _module(context: Context, part: str, name: str, place: Place) -> Iterator[Problem]:
    from rollcall.fit.user_modules import Mistake, NoModule, check_environment, check_reward

    judge = check_reward if part == "reward" else check_environment
    try:
        judge(name, Path(), lambda path: context.whole_file(path.as_posix()))
    except NoModule as error:
        yield Problem(place, error.cause, f"{error.fix} If it is new, `git add` it.", severity=WARNING)
    except Mistake as error:
        yield Problem(place, error.cause, error.fix)
