"""Scores a reply with a built-in reward, or with the user's `module:function(completion, answer)`."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from rollcall.fit.user_modules import check_reward
from rollcall.spec.settings import RlSettings
from rollcall_runner.tasks import user_code
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.attempt import Attempt, Peers, Score
from rollcall_runner.tasks.rewards.built_in import BUILT_IN, BuiltIn
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.user_code import TimeIsUp, UserCodeFailed

Reward = BuiltIn | Callable[[str, Any], Any]


class Scorer:
    """Scores attempts with the job's reward, or with the one that their problem names."""

    def __init__(self, settings: RlSettings, project: Path) -> None:
        self._default, self._project, self._timeout = settings.reward, project, settings.reward_timeout
        self._rewards = {name: load_reward(name, project) for name in (settings.reward, settings.eval.reward) if name}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._rewards.clear()

    def using(self, reward: str) -> Scorer:
        """Returns a view in which this reward takes the place of the job's."""
        view = copy.copy(self)
        view._default = reward
        return view

    async def score(self, attempt: Attempt, peers: Peers | None = None) -> Score:
        """Raises UserCodeFailed where the reward fails."""
        if (name := attempt.problem.reward or self._default) not in self._rewards:
            self._rewards[name] = load_reward(name, self._project)
        await asyncio.sleep(0)  # replies that came with this one are clocked before a reward holds the loop
        return Score(score(self._rewards[name], attempt.reply, attempt.problem, self._timeout), {})

    def score_now(self, attempts: Sequence[Attempt]) -> list[Score | UserCodeFailed]:
        """Scores a few attempts, each on its own, for code that has no event loop."""

        async def one(attempt: Attempt) -> Score | UserCodeFailed:
            try:
                return await self.score(attempt)
            except UserCodeFailed as error:
                return error

        async def every() -> list[Score | UserCodeFailed]:
            return await asyncio.gather(*map(one, attempts))

        return asyncio.run(every())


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
