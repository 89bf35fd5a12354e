"""What a job's reward, environment, tools and loss import is in its image or its overlay."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from rollcall.checks.context import Context
from rollcall.config.paths import kit_dir
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem
from rollcall.registry.overlay import IN_IMAGE, package_of
from rollcall.spec.lookup import rewards_by_place
from rollcall.spec.pins import pins_in
from rollcall.spec.releases import release_of_image
from rollcall.spec.settings import SettingKey
from rollcall.spec.text import decode

SEVERITY = BLOCKING
WHY = "The job would fail as it starts, after its wait in the queue."
_USER_CODE: tuple[SettingKey, ...] = ("environment.class", "tools", "loss")
_MOUNTED = ("rollcall", "rollcall_runner", "rollcall_kernels")
_OF_THE_IMAGES_PYTHON = ("tomllib",)  # newer than the oldest Python that runs this


def check(context: Context) -> Iterator[Problem]:
    """Checks the imports of jobs in supported images, since the packages of other images are unknown."""
    modules: dict[str, dict[str, None]] = {}
    for point in context.points:
        if point.scenario.kind == "rl" and context.project.uses_container(point.entry):
            names = [*rewards_by_place(point.settings).values(), *map(point.setting, _USER_CODE)]
            modules.setdefault(point.entry.image, {}).update({name: None for name in names if name and ":" in name})
    for image, its_modules in modules.items():
        if its_modules and (release := release_of_image(image)).is_supported:
            yield from _missing(context, f"images/{release.overlay}", list(its_modules))


def _missing(context: Context, lock: str, names: list[str]) -> Iterator[Problem]:
    from rollcall.fit.user_imports import outside_imports

    def read(path: Path) -> bytes | None:
        return context.whole_file(path.as_posix())

    def is_folder(path: Path) -> bool:
        return bool(context.project.tree.files(path.as_posix()))

    known = {*sys.stdlib_module_names, *_OF_THE_IMAGES_PYTHON, *_MOUNTED}
    found = [each for name in names for each in outside_imports(name, Path(), read, is_folder)]
    ours = pins_in((kit_dir() / lock).read_text())
    locked = ours if (own := read(Path(lock))) is None else pins_in(decode(own))
    # A package of the project's that nothing imports by its name may be where a module of another name comes from.
    is_sure = not locked.keys() - ours.keys() - {package_of(each.module) for each in found}
    for path, line, module in found:
        if module not in known and (package := package_of(module)) not in IN_IMAGE and package not in locked:
            known.add(module)
            message = f"`{module}` is not in vLLM's image, and {lock} has no package of that name."
            fix = f"Run `rollcall images add {package}`, if that is its package. If it is your own, `git add` it."
            yield Problem(Place(path.as_posix(), line), message, fix, severity=None if is_sure else WARNING)
