"""Says how a reward is called: in Rollcall's own form, or as TRL or verl would call it.

Before the queue its signature is read from its source. The job reads that of the imported function, and judges alike.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rollcall.fit.user_modules import (
    Function,
    Mistake,
    Read,
    from_disk,
    functions_in,
    may_bind,
    parse_module,
    required_after,
)
from rollcall.spec.typos import did_you_mean

Form = Literal["own", "trl", "verl", "verl-batch"]
# What each form may name, beside `reward-args`. TRL's also names the data's columns.
OFFERED: dict[Form, tuple[str, ...]] = {
    "own": ("prompt", "messages", "row", "thinking", "completion_ids", "truncated", "turns", "step"),
    "trl": ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
    "verl-batch": ("data_sources", "solution_strs", "ground_truths", "extra_infos"),
}
# Each built-in reward, with its arguments. They are numbers above 0, unless `_OTHER_KINDS` has them.
BUILT_IN_ARGUMENTS = {
    "math": ("answer_mark", "cut_is_wrong"),
    "exact": (),
    "none": (),
    "length-penalty": ("overlong_buffer",),
    "python-tests": ("test_timeout", "test_memory_mib"),
    "reasoning-gym": (),
}
_OTHER_KINDS = {"answer_mark": (str, 'Give a text, such as "####".'), "cut_is_wrong": (bool, "Give true or false.")}


class Signature(NamedTuple):
    place: str  # "file:line"
    positional: Sequence[str]
    keyword_only: Sequence[str] = ()
    required: Sequence[str] = ()
    has_args: bool = False
    has_kwargs: bool = False
    unread: Sequence[str] = ()  # the parameters that its body never mentions
    reads_messages: bool = False  # its body has `[0]["content"]`

    @property
    def form(self) -> Form:
        names = [*self.positional, *self.keyword_only]
        only_kwargs = self.has_kwargs and not (names or self.has_args)
        if "completions" in names or names[:1] in (["prompts"], ["completion_ids"]) or only_kwargs:
            return "trl"
        if "solution_strs" in names:
            return "verl-batch"
        beyond_two = {"data_source", "extra_info"} & {*names} or (self.has_kwargs and "ground_truth" in names)
        return "verl" if "solution_str" in names and beyond_two else "own"

    @property
    def by_name(self) -> list[str]:
        return [*self.positional[2 * (self.form == "own") :], *self.keyword_only]

    def takes(self, name: str) -> bool:
        return name in self.by_name or (self.has_kwargs and name not in self.positional)

    def needs(self, name: str) -> bool:
        return name in self.required and name not in self.unread

    @property
    def needs_answer(self) -> bool:
        return self.form == "own" and any(map(self.needs, self.positional[1:2]))


def signature_of(function: Function, path: Path | str) -> Signature:
    arguments = function.args
    positional = [each.arg for each in arguments.posonlyargs + arguments.args]
    keyword_only = [each.arg for each in arguments.kwonlyargs]
    read = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    subscripts = (ast.unparse(node) for node in ast.walk(function) if isinstance(node, ast.Subscript))
    return Signature(
        f"{path}:{function.lineno}",
        positional,
        keyword_only,
        required_after(function, 0),
        arguments.vararg is not None,
        arguments.kwarg is not None,
        [name for name in positional + keyword_only if name not in read],
        any(text.endswith(("[0]['content']", "[-1]['content']")) for text in subscripts),
    )


def read_signature(
    name: str, project: Path, read: Read = from_disk, decorated: bool = False, part: str = "reward"
) -> Signature | None:
    """Returns None where only importing the module would tell: for an imported or, by default, decorated one."""
    path, tree = parse_module(part, name, project, read)
    wanted, functions = name.split(":")[1], functions_in(tree)
    if function := functions.get(wanted):
        return None if function.decorator_list and not decorated else signature_of(function, path)
    if not may_bind(tree, wanted):
        cause = f"{path}: there is no function `{wanted}` in it.{did_you_mean(wanted, functions)}"
        raise Mistake(cause, f"Correct `{name}`.")
    return None


def signatures_of(names: Iterable[str], project: Path, read: Read = from_disk) -> dict[str, Signature | None]:
    return {name: read_signature(name, project, read) if ":" in name else None for name in names}


def needs_answer(names: Iterable[str], project: Path) -> bool:
    """Says whether one of these rewards surely reads the answer column."""
    return any(
        signature.needs_answer if signature else name in ("math", "exact", "python-tests")
        for name, signature in signatures_of(names, project).items()
    )


def environment_needs_answer(name: str, project: Path) -> bool:
    """Says whether the class's own `__init__` reads its answer."""
    path, tree = parse_module("environment", name, project)
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name.split(":")[1])
    made_by = [signature_of(init, path) for node in classes if (init := functions_in(node).get("__init__"))]
    return any(signature.needs(answer) for signature in made_by for answer in signature.positional[2:3])


def arguments_for(name: str, signature: Signature | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Picks those of `reward-args` that a reward takes, or may take where its signature is unknown."""
    if name in BUILT_IN_ARGUMENTS:
        return {key: value for key, value in arguments.items() if key in BUILT_IN_ARGUMENTS[name]}
    return {key: value for key, value in arguments.items() if not signature or signature.takes(key)}


def check_rewards(signatures: Mapping[str, Signature | None], arguments: Mapping[str, Any]) -> None:
    """Judges all of a job's rewards together, since they share `reward-args`."""
    known = [key for name in signatures for key in BUILT_IN_ARGUMENTS.get(name, ())]
    for key in filter(arguments.__contains__, known):
        if key in _OTHER_KINDS:
            kind, fix = _OTHER_KINDS[key]
            if type(arguments[key]) is not kind:
                raise Mistake(f"`reward-args.{key}` is {arguments[key]!r}.", fix)
        elif type(arguments[key]) not in (int, float) or not 0 < arguments[key] <= 1e8:
            raise Mistake(f"`reward-args.{key}` is {arguments[key]!r}.", "Give a number above 0, and at most 1e8.")
    for name, signature in signatures.items():
        if signature:
            _check_signature(name.split(":")[1], signature, arguments)
            known += signature.by_name
    taken = {key for name, signature in signatures.items() for key in arguments_for(name, signature, arguments)}
    if unknown := [key for key in arguments if key not in taken]:
        cause = f"no reward of the job takes `{unknown[0]}`.{did_you_mean(unknown[0], known)}"
        raise Mistake(cause, "Add it to the function's parameters, or correct `reward-args`.")


def _check_signature(function: str, signature: Signature, arguments: Collection[str]) -> None:
    place, form, first_two = signature.place, signature.form, signature.positional[:2]
    # These show that it was written for slime, or has its two the wrong way round.
    is_misplaced = "args" in first_two[:1] or {"completion", "response"} & {*first_two[1:]}
    if form == "own" and (is_misplaced or not (first_two or signature.has_args)):
        raise Mistake(
            f"{place}: write the reward as `def {function}(completion, answer)`.",
            "It is called once for each sample, with its text and the row's answer, and returns a number.",
        )
    if clash := [name for name in arguments if name in OFFERED[form] and signature.takes(name)]:
        raise Mistake(f"{place}: `{function}` gets `{clash[0]}` from the job.", "Rename that one of `reward-args`.")
    missing = [name for name in signature.by_name if name in signature.required]
    if form != "trl" and (missing := [name for name in missing if name not in (*OFFERED[form], *arguments)]):
        cause = f"{place}: `{function}` needs `{missing[0]}`.{did_you_mean(missing[0], OFFERED[form])}"
        raise Mistake(cause, f"Set it in `reward-args`, or name one of {', '.join(OFFERED[form])}.")
