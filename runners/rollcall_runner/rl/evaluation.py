"""Scores the model on held-out prompts."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from rollcall.spec import RunFolder
from rollcall.spec.eval_sets import Measure, pass_at
from rollcall.spec.settings import RlSettings
from rollcall_runner.rl.advantages import mean_reward, part_means
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.producer import Producer
from rollcall_runner.rl.sample_files import SampleFiles
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.training.sample import Group

log = logging.getLogger(__name__)


class HeldOutSet(NamedTuple):
    prompts: list[Prompt]
    task: Task
    pass_at: Sequence[int] = ()


class Schedule:
    """Says at which steps a job evaluates."""

    def __init__(self, settings: RlSettings, rung: int | None) -> None:
        self._settings, self._last_steps = settings, (settings.steps, rung)

    def before(self, step: int) -> dict[str, float]:
        return self._run(0, "eval_initial") if step == 0 and self._settings.eval.before_training else {}

    def after(self, step: int) -> dict[str, float]:
        done, interval = step + 1, self._settings.eval.interval
        return self._run(done, "eval") if done in self._last_steps or (interval and done % interval == 0) else {}

    def _run(self, steps_done: int, prefix: str) -> dict[str, float]:
        raise NotImplementedError


class Evaluation(Schedule):
    """Evaluates on the held-out sets, if any. Every rank makes the same calls, and the first gets the metrics."""

    def __init__(
        self,
        producer: Producer,
        sets: dict[str, HeldOutSet],
        settings: RlSettings,
        folder: RunFolder,
        rung: int | None = None,
    ) -> None:
        super().__init__(settings, rung)
        self._producer, self._sets = producer, sets
        self._files = SampleFiles(folder, "eval", lambda sample: sets[sample.source].prompts[sample.prompt_index])

    def _run(self, steps_done: int, prefix: str) -> dict[str, float]:
        started, metrics, every = time.perf_counter(), dict[str, float](), []
        for name, (prompts, task, ks) in self._sets.items():
            own = self._producer.produce(prompts, task, steps_done, f"{steps_done}-{name}".removesuffix("-"))
            for draw in self._producer.collect([own]):
                every += draw.groups
                metrics |= _means(draw.groups, f"{prefix}/{name}".removesuffix("/"))
                metrics |= {
                    Measure(name, k).metric(prefix): p for k in ks if (p := _pass_at(draw.groups, k)) is not None
                }
                reward, of_set = metrics[Measure(name).metric(prefix)], f" of {name}" if name else ""
                log.info(
                    "Reward on %d held-out prompts%s after %d steps: %.3f", len(prompts), of_set, steps_done, reward
                )
        if not every:
            return {}
        self._producer.team.failures.attempt(lambda: self._files.write(steps_done, every))
        if len(self._sets) > 1:  # each prompt counts once, however many replies its set asks for
            scored = [group for group in every if any(sample.reward is not None for sample in group)]
            metrics[Measure().metric(prefix)] = statistics.fmean(map(mean_reward, scored))
        return _means(every, prefix) | metrics | {f"{prefix}/seconds": time.perf_counter() - started}


def _means(groups: list[Group], prefix: str) -> dict[str, float]:
    samples = [sample for group in groups for sample in group]
    return {
        f"{prefix}/reward_mean": mean_reward(samples),
        **part_means(samples, f"{prefix}/"),
        f"{prefix}/response_len_mean": statistics.fmean(sample.generated_length for sample in samples),
        f"{prefix}/truncated_share": statistics.fmean(sample.truncated for sample in samples),
        f"{prefix}/failures": sum(bool(sample.failure) for sample in samples),
    }


def _pass_at(groups: list[Group], k: int) -> float | None:
    """Averages pass@k over the prompts, without those that failed samples have left with fewer than k scores."""
    scored = ([sample.reward >= 1 for sample in group if sample.reward is not None] for group in groups)
    chances = [pass_at(k, len(are_right), sum(are_right)) for are_right in scored if len(are_right) >= k]
    return statistics.fmean(chances) if chances else None
