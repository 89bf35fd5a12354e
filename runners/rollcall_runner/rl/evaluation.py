"""Scores the model on held-out prompts."""

from __future__ import annotations

import logging
import statistics
import time

from rollcall.spec import RunFolder
from rollcall.spec.settings import RlSettings
from rollcall_runner.rl.advantages import mean_reward
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.producer import Producer
from rollcall_runner.rl.sample_files import SampleFiles
from rollcall_runner.tasks.prompts import Prompt

log = logging.getLogger(__name__)


class Evaluation:
    """Evaluates on the held-out prompts, if any. Every rank makes the same calls, and the first gets the metrics."""

    def __init__(
        self, producer: Producer, prompts: list[Prompt], task: Task, settings: RlSettings, folder: RunFolder
    ) -> None:
        self._producer, self._prompts, self._task, self._settings = producer, prompts, task, settings
        self._files = SampleFiles(folder, "eval", prompts)

    def before(self, step: int) -> dict[str, float]:
        return self._run(0, "eval_initial") if step == 0 and self._settings.eval.before_training else {}

    def after(self, step: int) -> dict[str, float]:
        done, interval = step + 1, self._settings.eval.interval
        return self._run(done, "eval") if done == self._settings.steps or (interval and done % interval == 0) else {}

    def _run(self, steps_done: int, prefix: str) -> dict[str, float]:
        if not self._prompts:
            return {}
        started = time.perf_counter()
        own = self._producer.produce(self._prompts, self._task, steps_done, str(steps_done))
        if not (draws := self._producer.collect([own])):
            return {}
        self._producer.team.failures.attempt(lambda: self._files.write(steps_done, draws[0].groups))
        samples = draws[0].samples
        reward = mean_reward(samples)
        log.info("Reward on %d held-out prompts after %d steps: %.3f", len(self._prompts), steps_done, reward)
        return {
            f"{prefix}/reward_mean": reward,
            f"{prefix}/response_len_mean": statistics.fmean(sample.generated_length for sample in samples),
            f"{prefix}/truncated_share": statistics.fmean(sample.truncated for sample in samples),
            f"{prefix}/failures": sum(bool(sample.failure) for sample in samples),
            f"{prefix}/seconds": time.perf_counter() - started,
        }
