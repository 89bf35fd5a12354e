"""Runs a small engine inside the trainer's process, on transformers, for machines without a GPU."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, TopKLogitsWarper, TopPLogitsWarper

from rollcall.spec.families import family_of
from rollcall_runner.models.files import read_config
from rollcall_runner.rollout.engine import Completion, Connection, NamedTensors, Request, Sampling
from rollcall_runner.rollout.lockstep import Lockstep
from rollcall_runner.rollout.weight_audit import complete_weights


class EmbeddedEngine:
    """Samples in its own loop, since `generate()` would apply the model's defaults and prefill once per sample."""

    ranks = 1
    drives = True
    address: Path | str | None = None

    def __init__(self, model: Path, device: torch.device, dtype: torch.dtype, seed: str) -> None:
        if device.type == "cpu":  # transformers calls fla's GPU kernels wherever it can import them.
            sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
        config = read_config(model / "config.json")
        kind = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
        self._model = kind.from_pretrained(model, dtype=dtype).to(device).eval()
        self._carried = family_of(config).carried
        self._device = device
        self._seed = seed

    def load_weights(self, weights: NamedTensors) -> None:
        views = {name: view for name, view in self._checkpoint_views() if not name.startswith(self._carried)}
        for name, tensor in complete_weights(weights, views):
            views[name].copy_(tensor)

    def _checkpoint_views(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the weights under their checkpoint names. Unlike a checkpoint, transformers stacks experts."""
        saved = self._model.state_dict()
        buffers = [(name, buffer) for name, buffer in self._model.named_buffers() if name in saved]
        for name, parameter in [*self._model.named_parameters(), *buffers]:
            prefix, _, kind = name.rpartition(".")
            if not prefix.endswith(".experts"):
                yield name, parameter.data
                continue
            projections = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for number, expert in enumerate(parameter.data):
                for projection, view in zip(projections, expert.chunk(len(projections)), strict=True):
                    yield f"{prefix}.{number}.{projection}.weight", view

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        generator = torch.Generator(self._device)

        def reseed(seed: str) -> None:
            generator.manual_seed(random.Random(f"{self._seed}/{seed}").getrandbits(63))

        return nullcontext(Lockstep(functools.partial(self._generate, generator=generator), reseed))

    def explaining_failures(self) -> AbstractContextManager[None]:
        return nullcontext()

    @torch.no_grad()
    def _generate(self, requests: list[Request], generator: torch.Generator) -> list[Completion]:
        """Generates a batch of requests, whose sampling parameters may differ only in length."""
        sampling = requests[0].sampling
        stops = torch.tensor(sampling.stop_token_ids, dtype=torch.long, device=self._device)
        limits = torch.tensor([request.sampling.max_response_len for request in requests], device=self._device)
        prompts: dict[tuple[int, ...], int] = {}
        # Each running sample continues one row of the last pass.
        first_rows = [prompts.setdefault(tuple(request.prompt_ids), len(prompts)) for request in requests]
        rows, cache = torch.tensor(first_rows, device=self._device), None
        tokens, mask = self._left_padded(list(map(list, prompts)))
        ids: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in ids]
        running = torch.arange(len(ids), device=self._device)

        for length in range(1, int(limits.max()) + 1):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = self._model(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True,
                logits_to_keep=1,
            )  # fmt: skip
            cache = output.past_key_values
            logits = output.logits[:, -1]
            _ban(logits, dict(zip(rows.tolist(), (ids[n] for n in running.tolist()), strict=True)), sampling)
            drawn, drawn_logprobs = self._draw(logits, rows, sampling, generator)
            for sample, token, logprob in zip(running.tolist(), drawn.tolist(), drawn_logprobs.tolist(), strict=True):
                ids[sample].append(token)
                logprobs[sample].append(logprob)
            going = ~torch.isin(drawn, stops) & (limits[running] > length)
            if not going.any():
                break
            cache.reorder_cache(rows[going])
            mask = torch.nn.functional.pad(mask[rows[going]], (0, 1), value=1)
            tokens, running = drawn[going, None], running[going]
            rows = torch.arange(len(running), device=self._device)

        return [
            Completion(each, its_logprobs, truncated=each[-1] not in sampling.stop_token_ids)
            for each, its_logprobs in zip(ids, logprobs, strict=True)
        ]

    def _draw(
        self, logits: torch.Tensor, rows: torch.Tensor, sampling: Sampling, generator: torch.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if sampling.temperature == 0:
            best = logits.float().log_softmax(-1)[rows].max(-1)
            return best.indices, best.values
        scores = logits.float() / sampling.temperature
        scores = TopKLogitsWarper(sampling.top_k)(None, scores) if sampling.top_k else scores
        scores = TopPLogitsWarper(sampling.top_p)(None, scores) if sampling.top_p < 1 else scores
        logprobs = scores.log_softmax(-1)[rows]
        # This draws one uniform number per row; torch.multinomial would draw one for each token of the vocabulary.
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        uniform = torch.rand(len(rows), 1, dtype=torch.float64, device=self._device, generator=generator)
        drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
        return drawn[:, 0], logprobs.gather(1, drawn)[:, 0]

    def _left_padded(self, prompts: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        width = max(map(len, prompts))
        tokens = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        return torch.tensor(tokens, device=self._device), torch.tensor(mask, device=self._device)


def _ban(logits: torch.Tensor, written: dict[int, list[int]], sampling: Sampling) -> None:
    """Forbids, in each row, the ids that would complete a bad word."""
    for *start, last in sampling.bad_words_token_ids:
        logits[[row for row, ids in written.items() if not start or ids[-len(start) :] == start], last] = -torch.inf
