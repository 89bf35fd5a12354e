"""Scores a reply with a built-in reward, or with the user's `module:function(completion, answer)`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollcall.fit.user_modules import check_reward
from rollcall_runner.tasks import user_code
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.built_in import BUILT_IN, BuiltIn
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.user_code import TimeIsUp, UserCodeFailed

Reward = BuiltIn | Callable[[str, Any], Any]


def load_reward(name: str, project: Path) -> Reward:
    if name in BUILT_IN:
        return BUILT_IN[name]
    check_reward(name, project)
    return user_code.import_named("reward", "function", name, project)


def score(reward: Reward, reply: Reply, problem: Problem, timeout: float = 600) -> float:
    if isinstance(reward, BuiltIn):
        return reward.score(reply, problem)
    code = getattr(reward, "__code__", None)
    try:
        with user_code.time_limit(timeout):
            value = reward(reply.text, copy.deepcopy(problem.answer))  # other samples are judged against it too
    except (Exception, TimeIsUp) as error:
        where = user_code.where(error, Path(code.co_filename).parent) if code else ""
        cause, fix = f"raised {user_code.describe(error)}", "Make it return a number for any text."
        if isinstance(error, TimeIsUp):
            cause, fix = f"took over {timeout:g} s", "Raise `reward-timeout`."
        sample = f"the prompt at {problem.place} and the completion {user_code.excerpt(reply.text)}"
        raise UserCodeFailed("reward", f"{where}the reward {cause}, for {sample}. {fix}") from error
    if (number := user_code.finite_number(value)) is None:
        where = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
        message = f"{where}the reward returned {value!r} for the prompt at {problem.place}. Return a finite number."
        raise UserCodeFailed("reward", message)
    return number
