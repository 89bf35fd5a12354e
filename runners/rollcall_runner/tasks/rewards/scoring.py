"""Scores attempts with one reward or a weighted sum of several. Nothing slow runs on the job's event loop."""

from __future__ import annotations

import asyncio
import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollcall.fit.objective_limits import named_parts
from rollcall.spec.lookup import reward_names
from rollcall.spec.settings import RlSettings
from rollcall_runner.runtime.event_loop import ended_by_deaths
from rollcall_runner.tasks.rewards.attempt import Attempt, Peers, Score
from rollcall_runner.tasks.rewards.panel import Panel
from rollcall_runner.tasks.user_code import UserCodeFailed


class NoRewardApplies(UserCodeFailed):
    """Every reward has returned None, by which TRL's say that they do not apply. That stops no job."""


class Scorer:
    """Scores attempts with the job's rewards, or with the one that their problem names. Use it in a `with`."""

    def __init__(self, settings: RlSettings, project: Path) -> None:
        self._weights = settings.rewards or {settings.reward: 1}
        self._labels = dict(zip(self._weights, named_parts(settings), strict=True))
        self.adds_to_environment = bool(settings.rewards)  # whereas an environment's own reward replaces `reward`
        self._panel = Panel(list(dict.fromkeys([*self._weights, *reward_names(settings.mapping)])), settings, project)

    def __enter__(self) -> Scorer:
        return self

    def __exit__(self, *_: object) -> None:
        self._panel.close()

    def start(self, steps: int) -> None:
        """Starts all workers in the background, so that the first of the job's `steps` waits for none."""
        self._panel.steps = steps
        self._panel.start_workers()

    def using(self, reward: str) -> Scorer:
        """Returns a view in which this reward takes the place of the job's."""
        view = copy.copy(self)
        view._weights = {reward: 1}
        return view

    async def score(self, attempt: Attempt, peers: Peers | None = None) -> Score:
        """Returns the weighted sum of an attempt's rewards, or raises UserCodeFailed if one of them fails."""
        weights = {attempt.problem.reward: 1.0} if attempt.problem.reward else self._weights
        (peers := peers or Peers()).join(attempt)
        scores = await asyncio.gather(*(self._score_by(name, attempt, peers) for name in weights))
        given = {name: score for name, score in zip(weights, scores, strict=True) if score}
        if not any(weights[name] for name in given):
            raise NoRewardApplies("reward", f"every reward returned None for the prompt at {attempt.problem.place}.")
        total = sum(weights[name] * given[name].value for name in sorted(given))
        if not math.isfinite(total):
            raise UserCodeFailed("reward", f"the rewards' sum overflows at {attempt.problem.place}. Scale them down.")
        return Score(total, _parts(given, self._labels) if len(weights) > 1 else given[next(iter(weights))].parts)

    def score_now(self, attempts: Sequence[Attempt]) -> list[Score | UserCodeFailed]:
        """Scores a few attempts, each on its own, for code that has no event loop."""

        async def one(attempt: Attempt) -> Score | UserCodeFailed:
            try:
                return await self.score(attempt)
            except UserCodeFailed as error:
                return error

        async def every() -> list[Score | UserCodeFailed]:
            return await asyncio.gather(*map(one, attempts))

        return asyncio.run(ended_by_deaths(every()))

    async def _score_by(self, name: str, attempt: Attempt, peers: Peers) -> Score | None:
        if not self._panel.takes_batches(name):
            return (await self._panel.score(name, [attempt]))[0]
        await peers.complete.wait()
        if name not in peers.calls:
            peers.calls[name] = asyncio.ensure_future(self._panel.score(name, peers.attempts))
        scores: list[Score | None] = await peers.calls[name]
        return scores[peers.attempts.index(attempt)]


def _parts(scores: Mapping[str, Score], labels: Mapping[str, str]) -> dict[str, float]:
    """Returns several rewards and their parts by label. A part whose name is taken gets its reward's as a prefix."""
    uses = Counter([*labels.values(), *(part for score in scores.values() for part in score.parts)])
    return {labels[name]: score.value for name, score in scores.items()} | {
        part if uses[part] == 1 else f"{labels[name]}.{part}": value
        for name, score in scores.items()
        for part, value in score.parts.items()
    }
