"""Scores the model on held-out prompts."""

from __future__ import annotations

import logging
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollcall.spec import RunFolder
from rollcall_runner.rl.prompts import Prompt
from rollcall_runner.rl.sampler import Sampler
from rollcall_runner.rl.samples import mean_reward, write_samples
from rollcall_runner.rl.workload import Workload
from rollcall_runner.rollout.engine import Sampling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    prompts: list[Prompt]  # none, for a job without `eval`
    sampler: Sampler
    sampling: Sampling
    interval: int
    before_training: bool
    steps: int
    folder: Path

    def before(self, step: int) -> dict[str, float]:
        return self._run(0, "eval_initial") if step == 0 and self.before_training else {}

    def after(self, step: int) -> dict[str, float]:
        done = step + 1
        return self._run(done, "eval") if done == self.steps or (self.interval and done % self.interval == 0) else {}

    def _run(self, steps_done: int, prefix: str) -> dict[str, float]:
        if not self.prompts:
            return {}
        started = time.perf_counter()
        sampler = replace(self.sampler, logprob_samples=0)
        own = [sampler.draw(self.prompts, self.sampling, steps_done, str(steps_done))] if sampler.engine else []
        (draw,) = sampler.to_all(own)
        if sampler.team.is_first:
            write_samples(self.folder / f"eval-{steps_done:06}.jsonl", steps_done, draw.groups)
        samples = draw.samples
        reward = mean_reward(samples)
        log.info("Reward on %d held-out prompts after %d steps: %.3f", len(self.prompts), steps_done, reward)
        return {
            f"{prefix}/reward_mean": reward,
            f"{prefix}/response_len_mean": statistics.fmean(len(sample.own) for sample in samples),
            f"{prefix}/truncated_share": statistics.fmean(sample.truncated for sample in samples),
            f"{prefix}/failures": sum(bool(sample.failure) for sample in samples),
            f"{prefix}/seconds": time.perf_counter() - started,
        }


def evaluation_of(work: Workload, settings: dict[str, Any], sampler: Sampler, folder: RunFolder) -> Evaluation:
    interval, before = settings["eval"]["interval"], settings["eval"]["before-training"]
    sampler = replace(sampler, task=work.eval_task)
    return Evaluation(work.held_out, sampler, work.eval_sampling, interval, before, settings["steps"], folder.samples)
