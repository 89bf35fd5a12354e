"""A scorer that calls a function in this process, for tests of what surrounds scoring."""

from types import SimpleNamespace

from rollcall_runner.tasks.rewards.attempt import Score
from rollcall_runner.tasks.user_code import UserCodeFailed


def scorer_of(reward):
    async def score(attempt, peers):
        if (value := reward(attempt.reply.text, attempt.problem.answer)) is None:
            raise UserCodeFailed("reward", f"the reward returned None for the prompt at {attempt.problem.place}.")
        return Score(value, {})

    return SimpleNamespace(score=score)
