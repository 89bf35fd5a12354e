"""Judges the user's modules and environment from their source, since their imports may exist only in the image.

`check` asks, then `submit`, and the job again when it starts.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from pathlib import Path

from rollcall.spec import UserError
from rollcall.spec.typos import did_you_mean

Function = ast.FunctionDef | ast.AsyncFunctionDef
Read = Callable[[Path], bytes | None]
_METHODS = {"__init__": "self, messages, answer", "step": "self, reply", "reward": "self", "close": "self"}


class Mistake(UserError):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.cause, self.fix = cause, fix


class NoModule(Mistake):
    """The file of a module that a setting names is not there."""


def from_disk(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def check_environment(
    name: str, project: Path, read: Read = from_disk, arguments: Collection[str] | None = None
) -> None:
    """Raises Mistake unless the class can be called. `arguments` names the `environment.args`, if they are known."""
    path, tree = parse_module("environment", name, project, read)
    wanted = name.split(":")[1]
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    if not (found := classes.get(wanted)):
        if may_bind(tree, wanted):
            return
        cause = f"{path}: there is no class `{wanted}` in it.{did_you_mean(wanted, classes)}"
        raise Mistake(cause, "Correct `environment.class`.")
    methods = functions_in(found)
    for method, parameters in _METHODS.items():
        form = f"`def {method}({parameters})`"
        if method in methods and not _may_be_method(methods[method], parameters.count(",") + 1):
            raise Mistake(f"{path}:{methods[method].lineno}: write it as {form}.", "That is how it is called.")
        if method in ("__init__", "step") and not (method in methods or found.bases or found.decorator_list):
            raise Mistake(f"{path}:{found.lineno}: `{wanted}` needs {form}.", "Add it.")
    if arguments is not None and (made_by := methods.get("__init__")) and not made_by.decorator_list:
        _check_arguments(made_by, arguments, f"{path}:{made_by.lineno}: `{wanted}`")


def _may_be_method(function: Function, count: int) -> bool:
    """Says whether the job can call the method. Only `__init__` may ask for more arguments, and it cannot be async."""
    arguments, is_init = function.args, function.name == "__init__"
    takes_all = len(arguments.posonlyargs + arguments.args) >= count or arguments.vararg is not None
    fits = isinstance(function, ast.FunctionDef) if is_init else not required_after(function, count)
    return bool(function.decorator_list) or (takes_all and fits)


def required_after(function: Function, count: int) -> list[str]:
    arguments = function.args
    positional = arguments.posonlyargs + arguments.args
    named = [each for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not default]
    return [each.arg for each in positional[count : len(positional) - len(arguments.defaults)] + named]


def _check_arguments(init: Function, given: Collection[str], owner: str) -> None:
    taken = [each.arg for each in (init.args.posonlyargs + init.args.args)[3:] + init.args.kwonlyargs]
    if "row" in given:
        raise Mistake(
            f"{owner} gets the data's row as `row`.", "Give that argument another name in `environment.args`."
        )
    if not init.args.kwarg and (unknown := [name for name in given if name not in taken]):
        cause = f"{owner} takes no `{unknown[0]}`.{did_you_mean(unknown[0], taken)}"
        raise Mistake(cause, "Add it to `__init__`, or correct `environment.args`.")
    if missing := [name for name in required_after(init, 3) if name not in (*given, "row")]:
        raise Mistake(f"{owner} needs `{missing[0]}`.", "Set it in `environment.args`, or give it a default.")


def environment_may_score(name: str, project: Path) -> bool:
    """Returns False only if the class surely has no `reward()`, so that the job's `reward` judges its samples."""
    _, tree = parse_module("environment", name, project)
    found = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name.split(":")[1]]
    return not found or bool(found[-1].bases) or may_bind(ast.Module([*found[-1].body], []), "reward")


def parse_module(part: str, name: str, project: Path, read: Read = from_disk) -> tuple[Path, ast.Module]:
    """Finds and parses the module of `name`, which is the `module:name` that the setting `part` gives."""
    module, _, attribute = name.partition(":")
    stem = project.joinpath(*module.split("."))
    for path in (stem.with_suffix(".py"), stem / "__init__.py"):
        if (source := read(path)) is not None:
            try:
                return path, ast.parse(source, str(path))
            except (SyntaxError, ValueError) as error:
                place = f"{path}:{getattr(error, 'lineno', 1)}"
                raise Mistake(f"{place}: the {part}'s file is not Python: {error}.", "Correct it.") from error
    if module.endswith(".py"):
        raise Mistake(f"{part} {name}: a module's name has no `.py`.", f"Write `{module[:-3]}:{attribute}`.")
    fix = "The module's path starts at the project's root."
    if "." in module and not stem.parent.is_dir():
        fix += f" For a library's, write `from {module} import {attribute}` in a module there, and name that."
    raise NoModule(f"{part} {name}: there is no file {stem}.py.", fix)


def functions_in(block: ast.Module | ast.ClassDef) -> dict[str, Function]:
    return {node.name: node for node in block.body if isinstance(node, Function)}


def may_bind(tree: ast.Module, name: str) -> bool:
    """Says whether an import, an assignment or a conditional definition could give the module this name."""
    return any(
        (isinstance(node, ast.alias) and (node.asname or node.name) in (name, "*"))
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name)
        or (isinstance(node, Function | ast.ClassDef) and node.name == name)
        for node in ast.walk(tree)
    )
