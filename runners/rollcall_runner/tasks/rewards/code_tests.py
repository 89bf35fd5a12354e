"""Implements `python-tests`: it finds a reply's code, reads the row's tests, and runs both in the sandbox."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import functools
import json
import re
import textwrap
import warnings
from typing import Any, NamedTuple

from rollcall.spec import UserError
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.attempt import Attempt, Score
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.sandbox import Limits, run_python

_BLOCK = re.compile(r"```[ \t]*([\w+#]*)[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_DEFINITION = re.compile(r"^(?:async def|def|class) ", re.MULTILINE)
_FORMS = 'Give Python with `assert`s, a list of such lines, or {"inputs": [...], "outputs": [...]} for a program.'


class Case(NamedTuple):
    tests: str | None = None  # None for a program, which reads `stdin` and must print `output`
    stdin: str = ""
    output: str = ""


async def python_tests(
    attempt: Attempt, slots: asyncio.Semaphore, test_timeout: float = 10, test_memory_mib: float = 1024
) -> Score:
    cases = tests_of(attempt.problem)
    if not (code := code_of(attempt.reply, must_define=cases[0].tests is not None)):
        return Score(0.0, {"tests_timed_out": 0.0})
    async with slots:
        for case in cases:
            outcome = await run_python(code, case.tests, case.stdin, Limits(test_timeout, test_memory_mib))
            if not outcome.finished or (case.tests is None and _lines(outcome.output) != _lines(case.output)):
                return Score(0.0, {"tests_timed_out": float(outcome.is_late)})
    return Score(1.0, {"tests_timed_out": 0.0})


def code_of(reply: Reply, must_define: bool) -> str:
    """Returns the last Python block after the thinking. One that only shows how to use the code is passed over."""
    text = reply.after_thinking or ""
    blocks = [textwrap.dedent(code) for kind, code in _BLOCK.findall(text) if re.fullmatch("(?i)(py|python3?)?", kind)]
    defining = [code for code in blocks if must_define and _DEFINITION.search(code)]
    return (defining or blocks or ["" if reply.truncated else text.strip()])[-1]


def tests_of(problem: Problem) -> list[Case]:
    answer = problem.answer
    if isinstance(answer, str) and answer.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            answer = json.loads(answer)
    try:
        if isinstance(answer, list) and answer and all(isinstance(line, str) for line in answer):
            answer = "\n".join(answer)
        if not isinstance(answer, str):
            return _program_cases(answer)
        setup = problem.row.get("test_imports") or [], [problem.row.get("test_setup_code") or ""]  # MBPP's
        source = "\n".join(str(line) for lines in (*setup, [answer]) for line in lines).lstrip("\n")
        return [Case(_runnable(source, str(problem.row.get("entry_point") or "")))]
    except ValueError as error:
        raise UserError(f"{problem.place}: `python-tests` cannot use the answer: {error}. {_FORMS}") from error


def _program_cases(answer: Any) -> list[Case]:
    pairs: list[Any] = []
    if isinstance(answer, dict) and answer.get("fn_name"):
        raise ValueError("its cases are calls of `fn_name`")
    if isinstance(answer, dict) and all(isinstance(answer.get(key), list) for key in ("inputs", "outputs")):
        if len(answer["inputs"]) != len(answer["outputs"]):
            raise ValueError("it has not as many outputs as inputs")
        pairs = list(zip(answer["inputs"], answer["outputs"], strict=True))
    elif isinstance(answer, list) and all(isinstance(each, dict) for each in answer):
        pairs = [(each.get("input"), each.get("output")) for each in answer]
    if not pairs or not all(isinstance(text, str) for pair in pairs for text in pair):
        raise ValueError("it holds no tests as text")
    return [Case(None, *pair) for pair in pairs]


@functools.lru_cache(maxsize=1024)
def _runnable(source: str, entry_point: str) -> str:
    """Refuses tests that any code would pass. HumanEval's only define `check`, which is then called."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes such as "\d"
            tree = ast.parse(source)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"it is not Python ({error})") from error
    if not re.search(r"assert|\braise", source):
        raise ValueError("it asserts nothing, so any code would pass")
    if name := _unawaited_test(tree):
        raise ValueError(f"nothing awaits its `{name}`, so that test would never run")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.name in used:
            continue
        is_collected = node.name.startswith("test") and not node.args.args
        if node.name == "check" and entry_point:
            source += f"\ncheck({entry_point})"
        elif not is_collected and any(isinstance(each, ast.Assert) for each in ast.walk(node)):
            raise ValueError(f"nothing calls its `{node.name}`, so that test would never run")
    return source


def _unawaited_test(tree: ast.Module) -> str | None:
    """Names an `async` test that is only collected. Calling one runs none of it, except in unittest's async class."""
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    if "IsolatedAsyncioTestCase" in used:
        classes = [each for each in classes if not each.bases]
    members = [*tree.body, *(node for each in classes for node in each.body)]
    names = (node.name for node in members if isinstance(node, ast.AsyncFunctionDef))
    return next((name for name in names if name.startswith("test") and name not in used), None)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
