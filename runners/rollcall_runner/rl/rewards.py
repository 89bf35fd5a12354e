"""The built-in rewards, and the user's `module:function`. Each is called as reward(completion, answer)."""

from __future__ import annotations

import ast
import difflib
import functools
import importlib
import math
import numbers
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall_runner.rl.dataset import Problem

Reward = Callable[[str, Any], Any]


def exact_reward(completion: str, answer: Any) -> float:
    return float(completion.strip() == str(answer).strip())


def math_reward(completion: str, answer: Any) -> float:
    from math_verify import parse, verify

    return float(verify(_gold(str(answer)), parse(completion)))


@functools.lru_cache(maxsize=4096)
def _gold(answer: str) -> Any:
    from math_verify import parse

    final = answer.rpartition("####")[2].strip()  # GSM8K puts the result after its working
    return parse(final if "$" in final or "\\boxed" in final else f"${final}$") or parse(final)


_BUILT_IN: dict[str, Reward] = {"math": math_reward, "exact": exact_reward}


def load_reward(name: str, project: Path) -> Reward:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    check_reward(name, project)
    module_name, function_name = name.split(":")
    if str(project) not in sys.path:
        sys.path.insert(0, str(project))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(f"{_where(error, project)}importing the reward {name} raised {_describe(error)}") from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise UserError(f"{module.__file__}: there is no function `{function_name}` in it. Correct `reward: {name}`.")
    return function


def score(reward: Reward, completion: str, problem: Problem) -> float:
    code = getattr(reward, "__code__", None)
    try:
        value = reward(completion, problem.answer)
    except Exception as error:
        where = _where(error, Path(code.co_filename).parent) if code else ""
        raise UserError(
            f"{where}the reward raised {_describe(error)}, for the prompt at {problem.place} and the completion "
            f"{completion[:200]!r}. Make it return a number for any text."
        ) from error
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        where = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
        raise UserError(
            f"{where}the reward returned {value!r} for the prompt at {problem.place}. Return a finite number."
        )
    return float(value)


def check_reward(name: str, project: Path) -> None:
    """Judge the reward's source without running it: its imports may exist only inside the image."""
    if name in _BUILT_IN:
        return
    module_name, function_name = name.split(":")
    stem = project.joinpath(*module_name.split("."))
    path = next((file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()), None)
    if path is None:
        raise UserError(f"reward {name}: there is no file {stem}.py. The module's path starts at the project's root.")
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path}:{getattr(error, 'lineno', 1)}: the reward's file is not Python: {error}") from error
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    if function := functions.get(function_name):
        if not function.decorator_list and not _takes_completion_and_answer(function):
            raise UserError(f"{path}:{function.lineno}: write the reward as `def {function_name}(completion, answer)`.")
    elif not _may_bind(tree, function_name):
        near = "".join(f" Did you mean `{n}`?" for n in difflib.get_close_matches(function_name, functions, n=1))
        raise UserError(f"{path}: there is no function `{function_name}` in it.{near} Correct `reward: {name}`.")


def _takes_completion_and_answer(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    arguments = function.args
    positional = len(arguments.posonlyargs) + len(arguments.args)
    return (
        isinstance(function, ast.FunctionDef)
        and positional - len(arguments.defaults) <= 2
        and (positional >= 2 or arguments.vararg is not None)
        and None not in arguments.kw_defaults
    )


def _may_bind(tree: ast.Module, name: str) -> bool:
    """Whether an import, an assignment or a conditional `def` could give the module this name."""
    return any(
        (isinstance(node, ast.alias) and (node.asname or node.name) in (name, "*"))
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name)
        or (isinstance(node, ast.FunctionDef) and node.name == name)
        for node in ast.walk(tree)
    )


def _where(error: Exception, folder: Path) -> str:
    """The deepest line of the user's own code."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(folder)]
    own = [frame for frame in frames if "site-packages" not in frame.filename and frame.filename != __file__]
    return f"{own[-1].filename}:{own[-1].lineno}: " if own else ""


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
