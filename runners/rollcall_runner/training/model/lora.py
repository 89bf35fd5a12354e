"""Freezes a model, gives each of its projections an adapter, and merges the two for the engine and the export."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rollcall.fit.lora import MERGE_CHUNK
from rollcall.spec.settings import RlLora
from rollcall_runner.models.adapter_files import factor_name, is_adapted
from rollcall_runner.models.dither import dither_keys
from rollcall_runner.training.model.adapters import AdaptedLinear, Adapter, ExpertAdapter
from rollcall_runner.training.model.whole_tensors import Part, WholeTensors


class _Factors(NamedTuple):
    a: Part
    b: Part
    row_keys: torch.Tensor  # this and the next: of the dither, on the host, shaped to broadcast over the weight's part
    column_keys: torch.Tensor


class Lora:
    def __init__(self, model: Any, parts: list[Part], settings: RlLora, seed: int) -> None:
        """Changes the model in place. The adapters have no values until `initialize`."""
        self._rank, self._scale, self._seed = settings.rank, settings.alpha / settings.rank, seed
        self._model, self._tp = model, model.pg_collection.tp
        self._adapters: list[Adapter] = []
        self._factors: dict[Part, _Factors] = {}
        model.requires_grad_(False)
        by_weight: dict[torch.Tensor, list[Part]] = {}
        for part in (part for part in parts if is_adapted(part.name)):
            by_weight.setdefault(part.parameter, []).append(part)
        for path, weight in list(model.named_parameters()):
            if weight in by_weight:
                self._adapt(path, by_weight[weight])
        if model.pre_process:  # `recompute` would find no gradient wanted in a block whose input has none
            model.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
        each_a = {factors.a.name: factors.a for factors in self._factors.values()}
        self.whole = WholeTensors([*each_a.values(), *(each.b for each in self._factors.values())], model.pg_collection)

    def initialize(self) -> None:
        """Draws A as PEFT does, alike in every layout. B is zero, so that training starts from the model itself."""
        for a, b, *_ in self._factors.values():
            b.value().zero_()
            for number, view in enumerate(a.value() if a.is_stack else [a.value()], a.start):
                seed = random.Random(f"{self._seed}/{a.name.format(number)}").getrandbits(63)
                shards = self._tp.size() if a.split and not a.is_stack else 1
                inputs = view.shape[1] * shards
                drawn = torch.rand(self._rank, inputs, generator=torch.Generator().manual_seed(seed))
                view.copy_(((2 * drawn - 1) / inputs**0.5).chunk(shards, dim=1)[self._tp.rank() % shards])

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        for adapter in self._adapters:
            adapter.is_on = False
        try:
            yield
        finally:
            for adapter in self._adapters:
                adapter.is_on = True

    def merged(self, part: Part) -> torch.Tensor:
        """Gives this rank's shard of W + scale · B A, in the model's type."""
        weight = part.value()
        if not (factors := self._factors.get(part)):
            return weight
        a, b, merged = factors.a.value().float(), factors.b.value().float(), weight.new_empty(weight.shape)
        row_keys, column_keys = (keys.to(weight.device, non_blocking=True) for keys in factors[2:])
        step = max(1, MERGE_CHUNK // weight[0].numel())
        for at in (slice(start, start + step) for start in range(0, len(weight), step)):
            of_stack = at if part.is_stack else slice(None)
            exact = (b[at] @ a[of_stack]).mul_(self._scale).add_(weight[at])
            is_exact = weight.dtype == torch.float32
            merged[at] = exact if is_exact else _dithered(exact, row_keys[at], column_keys[of_stack])
        return merged

    def _adapt(self, path: str, parts: list[Part]) -> None:
        """Gives one of Megatron's weights an adapter. `parts` are the projections that it joins."""
        (owner_path, _, name), first = path.rpartition("."), parts[0]
        owner, weight = self._model.get_submodule(owner_path), first.parameter
        names = list(dict.fromkeys(part.name for part in parts))
        adapter: Adapter
        if first.is_stack:
            adapter = owner.adapters[name] = ExpertAdapter(weight, self._rank, self._scale)
        else:
            own_rows = weight.new_zeros(len(weight), len(names), 1)
            for part in parts:
                part.cut(own_rows[:, names.index(part.name)]).fill_(1)
            is_gated = first.name.endswith("gate_proj.weight")
            adapter = AdaptedLinear(owner, first.split or 0, own_rows, self._rank, self._scale, is_gated)
            self._model.set_submodule(owner_path, adapter)
        self._adapters.append(adapter)
        for part in parts:
            row = 0 if part.is_stack else names.index(part.name) * self._rank
            rows_of_a = functools.partial(torch.narrow, dim=-2, start=row, length=self._rank)
            a = Part(factor_name(part.name, "A"), adapter.lora_A, part.split or None, rows_of_a, start=part.start)
            b = replace(part, name=factor_name(part.name, "B"), parameter=adapter.lora_B)
            self._factors[part] = _Factors(a, replace(b, split=None) if part.split else b, *_keys(part))


def _keys(part: Part) -> tuple[torch.Tensor, torch.Tensor]:
    *_, rows, columns = part.shape
    if part.is_stack:
        numbers = range(part.start, part.start + part.shape[0])
        keys = [dither_keys(part.name.format(number), range(rows), range(columns)) for number in numbers]
        of_rows, of_columns = (torch.stack(list(map(torch.from_numpy, each))) for each in zip(*keys, strict=True))
        return of_rows[:, :, None], of_columns[:, None]
    top, left = (0, part.start) if part.split else (part.start, 0)
    keys_of_rows, keys_of_columns = dither_keys(part.name, range(top, top + rows), range(left, left + columns))
    return torch.from_numpy(keys_of_rows).view(*part.value().shape[:-1], 1), torch.from_numpy(keys_of_columns)


def _dithered(exact: torch.Tensor, row_keys: torch.Tensor, column_keys: torch.Tensor) -> torch.Tensor:
    """Does on the device what `dither.to_bf16` does, in `exact`'s own memory."""
    dither = (row_keys * column_keys).bitwise_right_shift_(16).bitwise_and_(0xFFFF)
    return exact.view(torch.int32).add_(dither).view(torch.bfloat16)[..., 1::2]
