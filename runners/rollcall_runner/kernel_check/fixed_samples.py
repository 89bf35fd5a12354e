"""Builds the kernel gate's fixed samples. A run's own differ between arms, and many of them have no gradient."""

from __future__ import annotations

import hashlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollcall.spec import RunFolder, write_json
from rollcall.spec.settings import RlSettings
from rollcall_runner.kernel_check.path_trial import PathTrial
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer

FIXED_SAMPLES_VERSION = 1
_ADVANTAGES = (1.0, -0.5, 0.75, -1.25)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FixedSamples:
    """Continues the data set's first prompts with more of its text, so that likely and unlikely tokens occur."""

    prompts: Sequence[Prompt]
    encode: Callable[[str], list[int]]
    count: int  # samples that one replica gets of a global batch
    max_response_len: int
    max_tokens: int

    def samples_for(self, share: float) -> list[Sample]:
        """Returns samples that fill `share` of the largest micro-batch that the job can train on."""
        prompts = list(itertools.islice(itertools.cycle(self.prompts), self.count))
        largest = min(self.max_tokens, sum(len(prompt.ids) + self.max_response_len - 1 for prompt in prompts))
        left, text, samples = math.ceil(share * largest), self._text(), []
        for prompt, advantage in zip(prompts, itertools.cycle(_ADVANTAGES)):
            if left <= 0:
                break
            # Where room runs out the prompt gives way too, or no response would be left.
            fits = len(prompt.ids) + self.max_response_len - 1 <= left
            ids = prompt.ids if fits else prompt.ids[-max(1, left // 2) :]
            response = list(itertools.islice(text, min(self.max_response_len, left - len(ids) + 1)))
            samples.append(Sample.of_reply(ids, response, [0.0] * len(response), advantage))
            left -= samples[-1].input_length
        return samples

    def _text(self) -> Iterator[int]:
        for prompt in itertools.cycle(self.prompts):
            yield from self.encode(str(prompt.problem.answer))
            yield from prompt.ids


def try_both_paths(
    trainer: Trainer, prompts: Sequence[Prompt], tokenizer: Any, settings: RlSettings, folder: RunFolder
) -> None:
    started, replicas = time.perf_counter(), trainer.team.size // (settings.tp * settings.pp * settings.cp)
    fixed = FixedSamples(
        prompts,
        lambda text: tokenizer.encode(text, add_special_tokens=False),
        math.ceil(settings.global_batch_size / replicas),
        settings.max_response_len,
        settings.max_tokens_per_gpu * settings.cp,
    )
    record = PathTrial(trainer).run(fixed.samples_for)
    samples = fixed.samples_for(record["share_of_micro_batch"])
    content = repr([(each.prompt_ids, each.response_ids, each.advantage) for each in samples])
    record |= {
        "version": FIXED_SAMPLES_VERSION,
        "samples": len(samples),
        "samples_sha256": hashlib.sha256(content.encode()).hexdigest(),
        "device": trainer.team.device.type,
        "wall_s": time.perf_counter() - started,
    }
    if trainer.team.is_first:
        write_json(folder.fixed_samples, record)
    log.info("Fixed samples: %d tokens through both log-prob paths in %.1f s", record["tokens"], record["wall_s"])
