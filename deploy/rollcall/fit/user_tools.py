"""Finds and judges the user's tools in their source, without running it: its imports may exist only in the image."""

from __future__ import annotations

import ast
from pathlib import Path

from rollcall.fit.user_modules import Function, Mistake, NoModule, Read, from_disk, may_bind, parse_module
from rollcall.spec.typos import did_you_mean

Definition = tuple[Path, Function]
_DEEPEST_IMPORT = 8


def check_tools(name: str, project: Path, read: Read = from_disk) -> None:
    for path, function in tool_definitions(name, project, read) or ():
        place, arguments = f"{path}:{function.lineno}: the tool `{function.name}`", function.args
        if arguments.posonlyargs or arguments.vararg or arguments.kwarg:
            raise Mistake(f"{place} has `/`, `*args` or `**kwargs`.", "A model passes each argument by its name.")
        if bare := [each.arg for each in arguments.args + arguments.kwonlyargs if not each.annotation]:
            raise Mistake(f"{place} has no type for `{bare[0]}`.", f"Write it as `{bare[0]}: str`, or as it is meant.")
        if not ast.get_docstring(function):
            raise Mistake(f"{place} has no docstring.", "Tell the model in one what it does, and under `Args:` how.")


def tool_definitions(name: str, project: Path, read: Read = from_disk) -> list[Definition] | None:
    """Returns None where only running the module would tell which functions they are."""
    path, tree = parse_module("tools", name, project, read)
    if not may_bind(tree, wanted := name.split(":")[1]):
        names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        cause = f"{path}: there is no `{wanted}` in it.{did_you_mean(wanted, names)}"
        raise Mistake(cause, f"List your functions as `{wanted} = [search, fetch]`, or correct `tools`.")
    return _definitions(name, project, read, _DEEPEST_IMPORT)


def _definitions(name: str, project: Path, read: Read, depth: int) -> list[Definition] | None:
    module, wanted = name.split(":")
    try:
        path, tree = parse_module("tools", name, project, read)
    except NoModule:  # an installed package
        return None
    statements = [statement for statement in tree.body if _touches(statement, wanted)]
    match statements if depth else []:
        case [ast.FunctionDef(decorator_list=[]) | ast.AsyncFunctionDef(decorator_list=[]) as function]:
            return [(path, function)]
        case [ast.ImportFrom(module=str(source), level=0, names=aliases)]:
            names = [f"{source}:{alias.name}" for alias in aliases if (alias.asname or alias.name) == wanted]
        case [ast.Assign(value=value) | ast.AnnAssign(value=value)] if isinstance(value, ast.List | ast.Tuple):
            names = [f"{module}:{item.id}" for item in value.elts if isinstance(item, ast.Name)]
            if len(names) < len(value.elts):
                return None
        case _:
            return None
    found = [_definitions(each, project, read, depth - 1) for each in names]
    return [definition for each in found for definition in each or ()] if found and all(found) else None


def _touches(statement: ast.stmt, name: str) -> bool:
    """Says whether a statement could bind a name, or change its value as `TOOLS.append(...)` does."""
    owners = (node.value for node in ast.walk(statement) if isinstance(node, ast.Attribute | ast.Subscript))
    if any(isinstance(owner, ast.Name) and owner.id == name for owner in owners):
        return True
    if isinstance(statement, Function):  # its variables are its own
        return statement.name == name
    return may_bind(ast.Module([statement], []), name)
