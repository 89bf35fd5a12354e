"""The data files, rewards and environments that entries name are in the project, and can be called as they will be."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from rollcall.checks.context import Context
from rollcall.config.entry import INFERENCEX_KINDS
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem
from rollcall.fit.data_files import meant_file, names_a_file, shards_of
from rollcall.spec.lookup import data_paths, own_rewards
from rollcall.spec.settings import SettingKey

SEVERITY = BLOCKING
WHY = "`submit` would refuse the job, perhaps when someone else needs it."
_USER_CODE: tuple[SettingKey, ...] = ("reward", "eval.reward", "environment.class", "tools")


def check(context: Context) -> Iterator[Problem]:
    points = [point for point in reversed(context.points) if point.scenario.kind not in INFERENCEX_KINDS]
    for (keys, path), point in {named: p for p in points for named in data_paths(p.settings).items()}.items():
        yield from _data_file(context, path, point.place_of_data(keys))
    for setting in _USER_CODE:
        for name, point in {point.setting(setting): point for point in points}.items():
            if name and ":" in name:
                yield from _module(context, setting, name, point.place_of(setting))
    for (keys, name), point in {named: p for p in points for named in own_rewards(p.settings).items()}.items():
        if ":" in name:
            yield from _module(context, "reward", name, point.place_at(keys))


def _data_file(context: Context, path: str, place: Place) -> Iterator[Problem]:
    """Data is often not committed, and a path outside the project may exist only on the cluster."""
    if path.startswith(("/", "~", "..")) or os.path.exists(context.project.root / path):  # noqa: PTH110 (never raises)
        return
    if (shards := shards_of(context.project.root / path)) and shards.names:
        return
    near = meant_file(context.project.root / path)
    if near or names_a_file(path):
        meant = Path(path).with_name(near).as_posix() if near else None
        fix = f"Did you mean `{meant}`?" if meant else "Correct the path, which starts at the project's root."
        yield Problem(place, f"the project has no file `{path}`.", fix, meant, WARNING)


def _module(context: Context, setting: SettingKey, name: str, place: Place) -> Iterator[Problem]:
    from rollcall.fit.user_modules import Mistake, NoModule, check_environment, check_reward
    from rollcall.fit.user_tools import check_tools

    judge = check_environment if setting == "environment.class" else check_tools if setting == "tools" else check_reward
    try:
        judge(name, Path(), lambda path: context.whole_file(path.as_posix()))
    except NoModule as error:
        yield Problem(place, error.cause, f"{error.fix} If it is new, `git add` it.", severity=WARNING)
    except Mistake as error:
        yield Problem(place, error.cause, error.fix)
