"""Spreads prompts over the engines and scores what comes back. Every rank ends up with all the samples."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from rollcall_runner.rl.advantages import group_advantages
from rollcall_runner.rl.prompts import Prompt
from rollcall_runner.rl.rewards import Reward, score
from rollcall_runner.rl.samples import Group, Sample
from rollcall_runner.rollout.engine import Completion, Engine, Request, Sampling
from rollcall_runner.team import Team


@dataclass(frozen=True)
class Sampler:
    team: Team
    engine: Engine | None  # None on a rank that only trains
    reward: Reward
    decode: Callable[[list[int]], str]
    standardise: bool  # divide advantages by their group's deviation

    def generate(self, prompts: list[Prompt], sampling: Sampling, version: int) -> list[list[Completion]]:
        leads = self.engine is not None and self.engine.drives
        leaders = [rank for rank, does in enumerate(self.team.gather(leads)) if does]
        engines = len(leaders)
        share = [prompt.ids for prompt in prompts[leaders.index(self.team.rank) :: engines]] if leads else []
        shares = self.team.gather(asyncio.run(self._ask(share, sampling, version)) if share else [])
        by_engine = [shares[rank] for rank in leaders]
        return [by_engine[index % engines][index // engines] for index in range(len(prompts))]

    async def _ask(self, prompts: list[list[int]], sampling: Sampling, version: int) -> list[list[Completion]]:
        assert self.engine
        count = sampling.samples_per_prompt
        repeated = [ids for ids in prompts for _ in range(count)]
        requests = [Request(ids, sampling, version, f"{version}/{n:06}") for n, ids in enumerate(repeated)]
        async with self.engine.connect(str(version), len(requests)) as connection:
            completions = await asyncio.gather(*map(connection.generate, requests))
        return [completions[start : start + count] for start in range(0, len(completions), count)]

    def score(self, prompts: list[Prompt], completions: list[list[Completion]]) -> list[Group]:
        """On one rank, since a reward need not give the same number twice."""
        pairs = list(zip(prompts, completions, strict=True))
        verdicts = self.team.on_first(lambda: [self._judge(*pair) for pair in pairs])
        return [
            [Sample(prompt, *parts) for parts in zip(group, *verdict, strict=True)]
            for (prompt, group), verdict in zip(pairs, verdicts, strict=True)
        ]

    def _judge(self, prompt: Prompt, completions: list[Completion]) -> tuple[list[str], list[float], list[float]]:
        texts = [self.decode(completion.ids) for completion in completions]
        rewards = [score(self.reward, text, prompt.problem) for text in texts]
        return texts, rewards, group_advantages(rewards, self.standardise)
