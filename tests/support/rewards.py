"""Scorers for tests: the real one, and one that calls a function in this process, for what surrounds scoring."""

from types import SimpleNamespace

from rollcall.spec.settings import RlSettings
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.attempt import Attempt, Score
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.scoring import Scorer
from rollcall_runner.tasks.user_code import UserCodeFailed


def scorer_of(reward):
    async def score(attempt, peers):
        if (value := reward(attempt.reply.text, attempt.problem.answer)) is None:
            raise UserCodeFailed("reward", f"the reward returned None for the prompt at {attempt.problem.place}.")
        return Score(value, {})

    return SimpleNamespace(score=score, adds_to_environment=False)


def scorer_for(folder, source="", **settings):
    """The real scorer, with `source` as own.py."""
    (folder / "own.py").write_text(source)
    return Scorer(RlSettings({name.replace("_", "-"): value for name, value in settings.items()}), folder)


def attempt(text, answer="4", truncated=False, ids=(7, 8), is_text=True, **row):
    problem = Problem(
        "data.jsonl:7", [{"role": "user", "content": "2+2?"}], answer, [str(answer)], row=row, is_text=is_text
    )
    return Attempt(problem, Reply(text, truncated), "<user>2+2?", ids)


def outcomes(scorer, *texts):
    """Scores the texts side by side, and gives each one's value or its failure's message."""
    scores = scorer.score_now([attempt(text) for text in texts])
    return [str(each) if isinstance(each, Exception) else each.value for each in scores]
