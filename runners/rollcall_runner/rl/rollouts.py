"""Which samples each step trains on, and when they are generated."""

from __future__ import annotations

from dataclasses import dataclass, field

from rollcall_runner.rl.prompts import PromptOrder
from rollcall_runner.rl.sampler import Sampler
from rollcall_runner.rl.samples import Draw, Rollout, is_tied
from rollcall_runner.rollout.engine import Sampling


@dataclass
class Rollouts:
    sampler: Sampler
    prompts: PromptOrder
    sampling: Sampling
    steps: int
    resample_tied: int
    overlap: bool
    _ready: dict[int, Rollout] = field(default_factory=dict)

    def take(self, step: int) -> Rollout:
        """None is ready at a job's first step, or after a resume: the prompts are the same, and the weights newer."""
        return self._ready.pop(step, None) or self._generate(step, version=step)

    def prepare_next(self, step: int) -> None:
        """Call it after the update and before the sync. Ranks that do not train get here, and begin, at once."""
        if self.overlap and step + 1 < self.steps:
            self._ready[step + 1] = self._generate(step + 1, version=step)

    def _generate(self, step: int, version: int) -> Rollout:
        draws = self._draw(step, version) if self.sampler.engine else []
        return Rollout(self.sampler.to_all(draws), staleness=step - version)

    def _draw(self, step: int, version: int) -> list[Draw]:
        prompts = self.prompts.for_step(step)
        draws = [self.sampler.draw(prompts, self.sampling, version, str(step))]
        for extra in range(self.resample_tied):
            untied = sum(not is_tied(group) for draw in draws for group in draw.groups)
            if untied >= len(prompts) or not draws[-1].groups:  # a draw that failed has none
                break
            draws.append(self.sampler.draw(self.prompts.spares(step, extra), self.sampling, version, f"{step}+{extra}"))
        return draws
