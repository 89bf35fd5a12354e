"""Spreads prompts over the engines, and collects their scored samples."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from typing import cast

from rollcall_runner.rl.advantages import group_advantages
from rollcall_runner.rl.episodes import Episodes, Exiting, Task
from rollcall_runner.rl.prompts import Prompt
from rollcall_runner.rl.samples import Draw, Group, Sample
from rollcall_runner.rollout.child_process import deaths_interrupt
from rollcall_runner.rollout.engine import Engine, Sampling
from rollcall_runner.setbacks import Setback
from rollcall_runner.team import Team

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampler:
    team: Team
    engine: Engine | None  # None on a rank that only trains
    task: Task
    standardise: bool  # divide advantages by their group's deviation
    logprob_samples: int | None = None  # of a draw, that bring the engine's log-probs; None for all

    def draw(self, prompts: list[Prompt], sampling: Sampling, version: int, name: str) -> Draw:
        """Among the ranks that host engines, which all get the whole. `name` tells it from a job's other draws."""
        assert self.engine
        hosts = self.team.side
        drivers = [rank for rank, drives in enumerate(hosts.gather(self.engine.drives)) if drives]
        share = prompts[drivers.index(hosts.rank) :: len(drivers)] if self.engine.drives else []
        count = sampling.samples_per_prompt
        with_logprobs = count if self.logprob_samples is None else math.ceil(self.logprob_samples / len(prompts))
        samples = [Sample(prompt, wants_logprobs=n < with_logprobs) for prompt in share for n in range(count)]

        def play() -> Draw:
            try:
                with deaths_interrupt(True):
                    return asyncio.run(self._play(samples, sampling, version, name))
            except Exiting as exiting:
                raise SystemExit(*exiting.args) from None

        shares = hosts.gather(None if hosts.setbacks.first else hosts.setbacks.attempt(play) if share else Draw([]))
        if not all(shares):
            return Draw([])  # `to_all` tells every rank why
        parts = [cast(Draw, shares[rank]) for rank in drivers]
        generating = max(part.generating_s for part in parts)
        return Draw(
            [parts[index % len(parts)].groups[index // len(parts)] for index in range(len(prompts))],
            generating,
            max(part.generating_s + part.scoring_s for part in parts) - generating,
            sum(part.retries for part in parts),
        )

    def to_all(self, draws: list[Draw]) -> list[Draw]:
        """The hosts' draws, on the ranks that only train too."""
        team = self.team
        team.halt_on_setback()
        if team.side is not team:
            draws = team.from_rank(team.trainers, draws)
        samples = [sample for draw in draws for sample in draw.samples]
        if failures := [sample.failure for sample in samples if sample.failure]:
            if len(failures) == len(samples):
                cause = f"all {len(samples)} samples of a rollout failed. The first: {failures[0]}"
                team.setbacks.report(Setback(cause, is_users=True))
                team.halt_on_setback()
            log.warning(
                "%d of %d samples failed and are skipped. The first: %s", len(failures), len(samples), failures[0]
            )
        return draws

    async def _play(self, samples: list[Sample], sampling: Sampling, version: int, name: str) -> Draw:
        assert self.engine
        count, started = sampling.samples_per_prompt, time.perf_counter()
        async with self.engine.connect(name, len(samples)) as connection:
            episodes = Episodes(self.task, connection, sampling, version)
            tasks = [asyncio.create_task(episodes.play(each, f"{name}/{n:06}")) for n, each in enumerate(samples)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        groups = [samples[start : start + count] for start in range(0, len(samples), count)]
        for group in groups:
            self._give_advantages(group)
        last_reply = episodes.last_reply_at
        return Draw(groups, last_reply - started, time.perf_counter() - last_reply, connection.retries)

    def _give_advantages(self, group: Group) -> None:
        """A sample that failed says nothing of the model, so it has none and does not move the others'."""
        if scored := [sample for sample in group if not sample.failure]:
            advantages = group_advantages([sample.reward for sample in scored], self.standardise)
            for sample, advantage in zip(scored, advantages, strict=True):
                sample.advantage = advantage
