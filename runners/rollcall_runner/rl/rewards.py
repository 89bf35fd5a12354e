"""The built-in rewards, and the user's `module:function`. Each is called as reward(completion, answer)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollcall.spec.user_modules import check_reward
from rollcall_runner.rl import user_code
from rollcall_runner.rl.dataset import Problem
from rollcall_runner.rl.user_code import TimeIsUp, UserCodeFailed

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
    return user_code.import_named("reward", "function", name, project)


def score(reward: Reward, completion: str, problem: Problem, timeout: float = 600) -> float:
    code = getattr(reward, "__code__", None)
    try:
        with user_code.time_limit(timeout):
            value = reward(completion, problem.answer)
    except (Exception, TimeIsUp) as error:
        where = user_code.where(error, Path(code.co_filename).parent) if code else ""
        cause, fix = f"raised {user_code.describe(error)}", "Make it return a number for any text."
        if isinstance(error, TimeIsUp):
            cause, fix = f"took over {timeout:g} s", "Raise `reward-timeout`."
        sample = f"the prompt at {problem.place} and the completion {completion[:200]!r}"
        raise UserCodeFailed("reward", f"{where}the reward {cause}, for {sample}. {fix}") from error
    if (number := user_code.finite_number(value)) is None:
        where = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
        message = f"{where}the reward returned {value!r} for the prompt at {problem.place}. Return a finite number."
        raise UserCodeFailed("reward", message)
    return number
