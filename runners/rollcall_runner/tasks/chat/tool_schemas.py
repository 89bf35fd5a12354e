"""Describes the user's tools for a chat template, with transformers' `get_json_schema`."""

from __future__ import annotations

import ast
import builtins
import copy
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollcall.fit.user_modules import Function
from rollcall.fit.user_tools import check_tools, tool_definitions
from rollcall.spec import UserError
from rollcall_runner.tasks.chat.calls import Schemas

_TYPES = {name: getattr(builtins, name) for name in ("str", "int", "float", "bool", "list", "dict", "tuple")}
_TYPES |= {name: getattr(typing, name) for name in ("Any", "Literal", "Optional", "Union", "List", "Dict", "Tuple")}
_PLAIN_NODES = (ast.Name, ast.Load, ast.Subscript, ast.Tuple, ast.Constant, ast.BinOp, ast.BitOr)
_SHORTEST = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}


def schema_of(function: Callable[..., Any], place: str) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # it evaluates the user's annotations
        raise UserError(
            f"{place}: the tool cannot be described to the model ({error}). Give each argument a type such as `str` "
            "or `list[int]`, and a line `name: What it is.` under the docstring's `Args:`."
        ) from error


def schemas_from_source(name: str, project: Path) -> Schemas:
    """Describes tools without running their module. Those that only it could tell are left out, or get a stand-in."""
    check_tools(name, project)
    found = [(_without_body(each), f"{path}:{each.lineno}") for path, each in tool_definitions(name, project) or ()]
    described = [schema_of(function, place) for function, place in found if function]
    return described or [{"type": "function", "function": _SHORTEST}]


def _without_body(function: Function) -> Callable[..., Any] | None:
    """Defines a function with the same signature and docstring. Returns None if a type is the module's own."""
    bare = copy.deepcopy(function)
    arguments = bare.args
    hints = [each.annotation for each in arguments.args + arguments.kwonlyargs] + [bare.returns]
    if not all(_is_plain(hint) for hint in hints if hint):
        return None
    bare.body = bare.body[:1]
    arguments.defaults = [ast.Constant(None) for _ in arguments.defaults]
    arguments.kw_defaults = [each and ast.Constant(None) for each in arguments.kw_defaults]
    scope = dict(_TYPES)
    exec(compile(ast.fix_missing_locations(ast.Module([bare], [])), "<tool>", "exec"), scope)
    return scope[bare.name]


def _is_plain(hint: ast.AST) -> bool:
    match hint:
        case ast.Subscript(value=ast.Name(id="Literal"), slice=choices):
            return all(isinstance(node, ast.Tuple | ast.Constant | ast.Load) for node in ast.walk(choices))
        case ast.Constant(value=value):
            return value is None  # text would be evaluated
        case ast.Name(id=name):
            return name in _TYPES
    return isinstance(hint, _PLAIN_NODES) and all(map(_is_plain, ast.iter_child_nodes(hint)))
