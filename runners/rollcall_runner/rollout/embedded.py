"""A small engine inside the trainer's process, on transformers, for machines without a GPU."""

from __future__ import annotations

import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from rollcall_runner.rollout.engine import Completion, NamedTensors, Sampling
from rollcall_runner.rollout.weight_audit import complete_weights


class EmbeddedEngine:
    """Samples by hand: `generate()` would apply the model's own defaults, and prefill a prompt once a sample."""

    def __init__(self, model: Path, sampling: Sampling, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device).eval()
        self._sampling = sampling
        self._device = device
        self._seed = seed
        self._truncation = LogitsProcessorList(
            ([TopKLogitsWarper(sampling.top_k)] if sampling.top_k else [])
            + ([TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else [])
        )

    @torch.no_grad()
    def load_weights(self, weights: NamedTensors) -> None:
        parameters = dict(self._model.named_parameters())
        for name, tensor in complete_weights(weights, parameters):
            parameters[name].copy_(tensor)

    @torch.no_grad()
    def generate(self, prompts: list[list[int]], version: int) -> list[list[Completion]]:
        count = self._sampling.samples_per_prompt
        generator = torch.Generator(self._device).manual_seed(random.Random(f"{self._seed}/{version}").getrandbits(63))
        stops = torch.tensor(self._sampling.stop_token_ids, dtype=torch.long, device=self._device)
        tokens, mask = self._left_padded(prompts)
        ids: list[list[int]] = [[] for _ in range(len(prompts) * count)]
        logprobs: list[list[float]] = [[] for _ in ids]
        running = torch.arange(len(ids), device=self._device)
        rows, cache = running // count, None  # the row of the last pass that each running sample continues

        for _ in range(self._sampling.max_response_len):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = self._model(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True,
                logits_to_keep=1,
            )  # fmt: skip
            cache = output.past_key_values
            drawn, drawn_logprobs = self._draw(output.logits[:, -1], rows, generator)
            for sample, token, logprob in zip(running.tolist(), drawn.tolist(), drawn_logprobs.tolist(), strict=True):
                ids[sample].append(token)
                logprobs[sample].append(logprob)
            going = ~torch.isin(drawn, stops)
            if not going.any():
                break
            cache.reorder_cache(rows[going])
            mask = torch.nn.functional.pad(mask[rows[going]], (0, 1), value=1)
            tokens, running = drawn[going, None], running[going]
            rows = torch.arange(len(running), device=self._device)

        completions = [
            Completion(each, its_logprobs, truncated=each[-1] not in self._sampling.stop_token_ids)
            for each, its_logprobs in zip(ids, logprobs, strict=True)
        ]
        return [completions[start : start + count] for start in range(0, len(completions), count)]

    def _draw(
        self, logits: torch.Tensor, rows: torch.Tensor, generator: torch.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = self._truncation(None, logits.float() / self._sampling.temperature).log_softmax(-1)[rows]
        # One uniform number a row; torch.multinomial draws one for each word of the vocabulary.
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        uniform = torch.rand(len(rows), 1, dtype=torch.float64, device=self._device, generator=generator)
        drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
        return drawn[:, 0], logprobs.gather(1, drawn)[:, 0]

    def _left_padded(self, prompts: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        width = max(map(len, prompts))
        tokens = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        return torch.tensor(tokens, device=self._device), torch.tensor(mask, device=self._device)
