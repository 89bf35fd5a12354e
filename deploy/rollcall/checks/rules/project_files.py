"""The data files and the user's code that entries name are in the project, and can be called as they will be."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rollcall.checks.context import Context
from rollcall.config.entry import INFERENCEX_KINDS
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem
from rollcall.fit.data_files import fix_for_variable, meant_file, names_a_file, shards_of
from rollcall.spec.lookup import data_paths, reward_names, rewards_by_place
from rollcall.spec.settings import SettingKey
from rollcall.sweep.expand import Point

if TYPE_CHECKING:
    from rollcall.fit.user_modules import Mistake

SEVERITY = BLOCKING
WHY = "`submit` would refuse the job, perhaps when someone else needs it."
_USER_CODE: tuple[SettingKey, ...] = ("environment.class", "tools")


def check(context: Context) -> Iterator[Problem]:
    points = [point for point in reversed(context.points) if point.scenario.kind not in INFERENCEX_KINDS]
    for (keys, path), point in {named: p for p in points for named in data_paths(p.settings).items()}.items():
        yield from _data_file(context, path, point.place_of_data(keys))
    for point in {repr((reward_names(p.settings), p.setting("reward-args"))): p for p in points}.values():
        yield from _rewards(context, point)
    for setting in _USER_CODE:
        for name, point in {point.setting(setting): point for point in points}.items():
            if name:
                yield from _module(context, setting, name, point.place_of(setting))
    with_loss = (point for point in points if point.setting("loss"))
    for point in {
        repr((p.rl.loss, [*(p.rl.loss_args or ())], bool(p.rl.kl_coef), p.rl.algorithm)): p for p in with_loss
    }.values():
        yield from _loss(context, point)


def _data_file(context: Context, path: str, place: Place) -> Iterator[Problem]:
    """Warns of a data file that the project lacks.

    It does not block, since data is often not committed. A path outside the project may exist only on the cluster.
    """
    if path.startswith(("/", "~", "..")) or os.path.exists(context.project.root / path):  # noqa: PTH110 (never raises)
        return
    if (shards := shards_of(context.project.root / path)) and shards.names:
        return
    near = meant_file(context.project.root / path)
    if fix := fix_for_variable(path):
        yield Problem(place, f"the project has no file `{path}`.", fix, severity=WARNING)
    elif near or names_a_file(path):
        meant = Path(path).with_name(near).as_posix() if near else None
        fix = f"Did you mean `{meant}`?" if meant else "Correct the path, which starts at the project's root."
        yield Problem(place, f"the project has no file `{path}`.", fix, meant, WARNING)


def _module(context: Context, setting: SettingKey, name: str, place: Place) -> Iterator[Problem]:
    from rollcall.fit.user_modules import Mistake, check_environment
    from rollcall.fit.user_tools import check_tools

    judge = check_environment if setting == "environment.class" else check_tools
    try:
        judge(name, Path(), lambda path: context.whole_file(path.as_posix()))
    except Mistake as error:
        yield _problem(error, place)


def _loss(context: Context, point: Point) -> Iterator[Problem]:
    from rollcall.fit.user_loss import check_loss
    from rollcall.fit.user_modules import Mistake

    try:
        check_loss(point.rl, Path(), lambda path: context.whole_file(path.as_posix()))
    except Mistake as error:
        yield _problem(error, point.place_of("loss"))


def _rewards(context: Context, point: Point) -> Iterator[Problem]:
    names, arguments = reward_names(point.settings), point.setting("reward-args") or {}
    if not (arguments or any(":" in name for name in names)):
        return
    from rollcall.fit.user_modules import Mistake
    from rollcall.fit.user_rewards import OFFERED, check_rewards, read_signature

    signatures = dict.fromkeys(names)
    places = {name: point.place_at(keys) for keys, name in rewards_by_place(point.settings).items() if ":" in name}
    for name, place in places.items():
        try:
            signature = signatures[name] = read_signature(name, Path(), lambda p: context.whole_file(p.as_posix()))
        except Mistake as error:
            yield _problem(error, place)
            continue
        if signature and signature.form == "own" and (second := {*signature.positional[1:2]} & {*OFFERED["own"]}):
            cause = f"{signature.place}: `{min(second)}` is the second parameter, so it gets the row's answer."
            yield Problem(place, cause, f"To get the {min(second)}, put `*,` before it.", severity=WARNING)
    try:
        check_rewards(signatures, arguments)
    except Mistake as error:
        yield _problem(error, point.place_of("reward-args") if arguments else next(iter(places.values())))


def _problem(error: Mistake, place: Place) -> Problem:
    from rollcall.fit.user_modules import NoModule

    if isinstance(error, NoModule):
        return Problem(place, error.cause, f"{error.fix} If it is new, `git add` it.", severity=WARNING)
    return Problem(place, error.cause, error.fix)
