"""Streams samples to the trainer, and decides which prompts come next and with which weights."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rollcall.fit.staleness import lead_of
from rollcall.spec.settings import RlSettings
from rollcall_runner.rl.advantages import is_tied, mean_reward, part_means
from rollcall_runner.rl.conversation import tool_metrics
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.lead import Lead
from rollcall_runner.rl.occupancy import Usage, idle_share
from rollcall_runner.rl.producer import Draw, Producer
from rollcall_runner.rl.prompt_queue import PromptQueue
from rollcall_runner.rl.transcripts import KEY, Transcripts
from rollcall_runner.tasks.prompt_order import prompt_order
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.training.sample import Group, Sample


class SampleStream:
    """Streams samples to the first rank; every rank makes the same calls. On-policy training has no lead."""

    def __init__(
        self, producer: Producer, prompts: Sequence[Prompt], task: Task, settings: RlSettings, state: Mapping[str, Any]
    ) -> None:
        self._producer, self._task, self._settings = producer, task, settings
        self._order = prompt_order(prompts, settings.seed, settings.data.shuffle)
        self._epoch_size = len(prompts)
        self._batches_taken: int = state.get("batches_taken", 0)
        self._queue = PromptQueue(state, self._batches_taken * settings.prompts_per_step)
        self._transcripts, self._lead = Transcripts(state.get(KEY, {}) if lead_of(settings) else {}), None
        if lead_of(settings):
            self._lead = Lead(producer, self._order, self._queue, self._transcripts, task, settings)
        self.probes: list[Sample] = []  # with a lead: a few tokens that the last batch's own weights have written

    def state(self) -> dict[str, Any]:
        """Returns the state to checkpoint, with what this rank's engine has written ahead. Call it after `settle`."""
        ahead = self._transcripts.snapshot()
        return {"batches_taken": self._batches_taken} | self._queue.state() | ({KEY: ahead} if ahead else {})

    def take(self, count: int) -> tuple[list[Group], dict[str, float]]:
        """Gives the next `count` groups and their metrics. Each batch makes one version of the weights."""
        version, producer = self._batches_taken, self._producer
        if producer.connection:
            producer.connection.restart(len(producer.own_part(range(count))) * self._task.sampling.samples_per_prompt)
        draws, self.probes = self._lead.take(version, count) if self._lead else (self._generate(count, version), [])
        self._batches_taken += 1
        if not draws:
            return [], {}
        # Tied groups stay where nothing replaces them, so that the batch keeps its size.
        spares = (group for draw in draws[1:] for group in draw.groups if not is_tied(group))
        groups = [next(spares, group) if is_tied(group) else group for group in draws[0].groups]
        epochs = {"rollout/epoch": self._queue.taken / self._epoch_size} if self._settings.epochs else {}
        return groups, _metrics(groups, draws, version) | epochs | (_ages(groups, version) if self._lead else {})

    def settle(self) -> None:
        """Leaves the engines ready for new weights. Ranks that do not train go on generating until the others call."""
        if self._lead:
            self._lead.settle()

    def usage(self, step_s: float, waiting_s: float) -> dict[str, float]:
        """Returns metrics of the GPUs' use in the last step, which spent `waiting_s` of `step_s` on samples."""
        team, connection = self._producer.team, self._producer.connection
        own = connection.usage() if connection else Usage()
        usages = team.collect(own, self._producer.drivers) or [own]
        full_s, apart = statistics.fmean(each.full_s for each in usages), 1 - team.trainers / team.size
        metrics = {"perf/idle_share": idle_share(step_s, waiting_s, full_s, apart)}
        if self._lead:  # the batch's own tokens were written over several steps
            metrics["rollout/tokens_per_s"] = sum(each.tokens for each in usages) / self._lead.generating_s
        return metrics

    def _generate(self, count: int, version: int) -> list[Draw]:
        """Draws further prompts while too many groups tie, which is DAPO's dynamic sampling."""
        producer, team, batch = self._producer, self._producer.team, self._batches_taken
        self._queue.finish(positions := self._queue.begin(count))
        prompts = [self._order.run(position, 1)[0] for position in positions]
        own = [producer.produce(prompts, self._task, version, str(batch))]
        for extra in range(self._settings.resample_tied if team.generates else 0):
            untied = sum(not is_tied(group) for draw in own for group in draw.groups)
            if sum(team.side.gather(count if team.failures.first else untied)) >= count:
                break
            seed = f"{batch}+{extra}"
            own.append(producer.produce(self._order.spares(seed, count), self._task, version, seed))
        return producer.collect(own)


def _metrics(groups: list[Group], draws: list[Draw], version: int) -> dict[str, float]:
    """Returns rollout metrics. Means are of the first draw, since dropping tied groups would bias them."""
    first, everything = draws[0].samples, [sample for draw in draws for sample in draw.samples]
    tied, seconds = sum(map(is_tied, groups)), sum(draw.generating_s for draw in draws)
    return {
        "rollout/reward_mean": mean_reward(first if any(not sample.failure for sample in first) else everything),
        "rollout/reward_min": min(sample.reward for sample in everything if sample.reward is not None),
        "rollout/failed_share": statistics.fmean(bool(sample.failure) for sample in everything),
        "rollout/response_len_mean": statistics.fmean(sample.generated_length for sample in first),
        "rollout/truncated_share": statistics.fmean(sample.truncated for sample in first),
        "rollout/turns_mean": statistics.fmean(sum(t["role"] == "assistant" for t in each.turns) for each in first),
        **tool_metrics(first),
        **part_means(first),
        **_by_source(first),
        "rollout/tied_groups": tied,
        "rollout/replaced_groups": sum(map(is_tied, draws[0].groups)) - tied,
        "rollout/tokens_per_s": sum(sample.generated_length for sample in everything) / seconds,
        "rollout/retries": sum(draw.retries for draw in draws),
        "rollout/reward_failures": sum(sample.failed_part == "reward" for sample in everything),
        "rollout/environment_failures": sum(sample.failed_part == "environment" for sample in everything),
        "rollout/staleness": version - min(span.version for sample in everything for span in sample.generated),
        "perf/reward_s": sum(draw.scoring_s for draw in draws),
    }


def _ages(groups: list[Group], version: int) -> dict[str, float]:
    spans = [span for group in groups for sample in group for span in sample.generated]
    ages, lengths = [version - span.version for span in spans], [span.stop - span.start for span in spans]
    return {"rollout/staleness_mean": statistics.fmean(ages, lengths)}


def _by_source(samples: list[Sample]) -> dict[str, float]:
    """Returns the means of each source of a mix that has a scored sample in this step."""
    metrics = {}
    for name in dict.fromkeys(sample.source for sample in samples if sample.source and not sample.failure):
        own = [sample for sample in samples if sample.source == name]
        metrics[f"rollout/{name}/share"] = len(own) / len(samples)
        metrics[f"rollout/{name}/reward_mean"] = mean_reward(own)
        metrics[f"rollout/{name}/response_len_mean"] = statistics.fmean(sample.generated_length for sample in own)
        metrics[f"rollout/{name}/truncated_share"] = statistics.fmean(sample.truncated for sample in own)
    return metrics
