"""Implements `reasoning-gym`: it scores the reply's `<answer>` with the scorer of the task that wrote the row."""

from __future__ import annotations

import ast
import functools
import inspect
import json
import re
import warnings
from typing import TYPE_CHECKING, Any

from rollcall.spec import UserError
from rollcall_runner.tasks.rewards.final_answer import Reply

if TYPE_CHECKING:  # a worker has no use for the readers of data
    from rollcall_runner.tasks.data.dataset import Problem

_RUNS_ANSWERS = re.compile(r"\b(?:eval|parse_expr)\(answer")
_NAME = re.compile(r"[A-Za-z_]\w+")
_MATH_NAMES = frozenset(("sin", "cos", "tan", "asin", "acos", "atan", "exp", "log", "ln", "sqrt", "pi"))


def gym_entry(problem: Problem) -> dict[str, Any]:
    """Returns the row's task, that task's options, and the entry as reasoning-gym made it."""
    try:
        stored = ast.literal_eval(problem.row["reasoning_gym"])
        return {key: stored[key] for key in ("task", "options", "entry")}
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        cause = "the row has no `reasoning_gym` column as `rollcall gym` writes it."
        raise UserError(f"{problem.place}: {cause} Write the data with that command.") from error


def gym_reward(reply: Reply, stored: dict[str, Any]) -> float | dict[str, float]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)  # from its dependencies
        from reasoning_gym.utils import extract_answer

    task, runs_answers = _task(stored["task"], json.dumps(stored["options"]))
    answer = extract_answer(reply.after_thinking or "")
    if answer is None or (runs_answers and not _is_harmless(answer, stored["entry"]["answer"] or "")):
        return 0.0
    try:
        return float(task.score_answer(answer, stored["entry"]))
    except Exception:  # some scorers take the answer's form for granted
        return {"score": 0.0, "scorer_raised": 1.0}


@functools.cache
def _task(name: str, options: str) -> tuple[Any, bool]:
    import reasoning_gym

    task = reasoning_gym.create_dataset(name, **json.loads(options))
    return task, bool(_RUNS_ANSWERS.search(inspect.getsource(type(task))))


def _is_harmless(answer: str, right: str) -> bool:
    """Says whether an answer is safe for a scorer's `eval`: a literal list, or text that names only what math does."""
    try:
        if isinstance(ast.literal_eval(answer), list):
            return True
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        pass
    known = _MATH_NAMES.union(_NAME.findall(right))
    return answer.isascii() and not re.search("['\"]", answer) and known.issuperset(_NAME.findall(answer))
