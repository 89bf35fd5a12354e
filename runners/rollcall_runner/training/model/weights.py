"""Maps Hugging Face's tensors to views of Megatron's parameters. One table serves loading, syncing and export."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rollcall.fit.model_shape import ModelShape
from rollcall.spec.families import DeltaNet, Experts
from rollcall_runner.models.hf_weights import HfWeights
from rollcall_runner.models.weight_files import HEAD
from rollcall_runner.training.model.whole_tensors import CHOICE_BIAS, Part, WholeTensors


class WeightMap:
    def __init__(self, model: Any, shape: ModelShape) -> None:
        self._embedding = shape.family.embedding
        self._is_tied = model.share_embeddings_and_output_weights
        self.parts = list(_with_starts(_parts(model, shape), model.pg_collection))
        exported = (part for part in self.parts if not (self._is_tied and part.name == HEAD))
        self.whole = WholeTensors(exported, model.pg_collection)

    def load(self, folder: Path) -> None:
        """Loads a checkpoint's weights. Each rank reads only its own shards."""
        stored = HfWeights(folder)
        stored.require(self.whole.shapes)
        for part in self.parts:
            view, dim = part.value(), part.split or 0
            if part.is_stack:
                for number, expert in enumerate(view, part.start):
                    expert.copy_(stored.read(part.name.format(number), 0, 0, len(expert)))
                continue
            name = self._embedding if self._is_tied and part.name == HEAD else part.name
            tensor = stored.read(name, dim, part.start, part.shape[dim])
            if part.rows:
                view.zero_()[: len(tensor)].copy_(tensor)
            else:
                view.copy_(tensor.reshape(view.shape))


def _with_starts(parts: Iterable[Part], groups: Any) -> Iterator[Part]:
    before: dict[str, int] = collections.defaultdict(int)  # the rows of a tensor that its earlier parts have
    for part in parts:
        if part.is_stack:
            yield replace(part, start=part.shape[0] * groups.ep.rank())
        elif part.split is None:
            yield part
        else:
            yield replace(part, start=before[part.name] + part.shape[part.split] * groups.tp.rank())
            before[part.name] += part.shape[part.split] * groups.tp.size()


def _parts(model: Any, shape: ModelShape) -> Iterator[Part]:
    family, layers = shape.family, model.decoder.layers
    if model.pre_process:
        yield Part(family.embedding, model.embedding.word_embeddings.weight, 0, rows=shape.vocabulary)
    for attention_layer, mlp_layer in zip(layers[::2], layers[1::2], strict=True):
        block = f"{family.prefix}.layers.{attention_layer.layer_number // 2}"
        yield Part(f"{block}.input_layernorm.weight", attention_layer.input_layernorm.weight)
        if (net := family.delta_net) and attention_layer.layer_number // 2 in net.blocks:
            yield from _delta_net_parts(f"{block}.linear_attn", attention_layer.self_attention, net)
        else:
            yield from _attention_parts(f"{block}.self_attn", attention_layer.self_attention)
        yield Part(f"{block}.post_attention_layernorm.weight", mlp_layer.pre_mlp_layernorm.weight)
        if family.experts and hasattr(mlp_layer.mlp, "experts"):
            yield from _expert_parts(f"{block}.mlp", mlp_layer.mlp, family.experts)
        else:
            yield from _mlp_parts(f"{block}.mlp", mlp_layer.mlp)
    if model.post_process:
        yield Part(f"{family.prefix}.norm.weight", model.decoder.final_norm.weight)
        if model.output_layer.weight is not None:  # a tied head has a copy only on a later pipeline stage
            yield Part(HEAD, model.output_layer.weight, 0, rows=shape.vocabulary)


def _attention_parts(prefix: str, attention: Any) -> Iterator[Part]:
    config = attention.config
    queries = config.num_attention_heads // config.num_query_groups * (1 + config.attention_output_gate)
    rows = [config.kv_channels * count for count in (queries, 1, 1)]
    for kind in ("weight", "bias") if config.add_qkv_bias else ("weight",):
        # Megatron stores, for each key-value head in turn, its queries, its key and its value.
        names = [f"{prefix}.{letter}_proj.{kind}" for letter in "qkv"]
        yield from _grouped_parts(names, getattr(attention.linear_qkv, kind), rows)
    if config.qk_layernorm:
        yield Part(f"{prefix}.q_norm.weight", attention.q_layernorm.weight)
        yield Part(f"{prefix}.k_norm.weight", attention.k_layernorm.weight)
    yield Part(f"{prefix}.o_proj.weight", attention.linear_proj.weight, 1)


def _delta_net_parts(prefix: str, layer: Any, net: DeltaNet) -> Iterator[Part]:
    projections = [f"{prefix}.in_proj_{name}.weight" for name in ("qkv", "qkv", "qkv", "z", "b", "a")]
    yield from _grouped_parts(projections, layer.in_proj.weight, net.sections)
    yield from _grouped_parts([f"{prefix}.conv1d.weight"] * 3, layer.conv1d, net.sections[:3])
    yield Part(f"{prefix}.A_log", layer.A_log, 0)
    yield Part(f"{prefix}.dt_bias", layer.dt_bias, 0)
    yield Part(f"{prefix}.norm.weight", layer.norm.weight)
    yield Part(f"{prefix}.out_proj.weight", layer.out_proj.weight, 1)


def _grouped_parts(names: list[str], parameter: Any, rows: Sequence[int]) -> Iterator[Part]:
    def section(number: int, whole: torch.Tensor) -> torch.Tensor:
        return whole.unflatten(0, (-1, sum(rows))).split(list(rows), dim=1)[number]

    for number, name in enumerate(names):
        yield Part(name, parameter, 0, functools.partial(section, number), grouped=True)


def _expert_parts(prefix: str, layer: Any, experts: Experts) -> Iterator[Part]:
    yield Part(f"{prefix}.gate.weight", layer.router.weight)
    if experts.sigmoid:
        yield Part(f"{prefix}.{CHOICE_BIAS}", layer.router.choice_bias)
    yield from _projections(f"{prefix}.experts.{{}}", layer.experts.gate_up, layer.experts.down)
    if experts.shared_inner:
        yield from _mlp_parts(f"{prefix}.{experts.shared_name}", layer.shared_experts)
    if experts.shared_gate:
        yield Part(f"{prefix}.{experts.shared_name}_gate.weight", layer.shared_experts.gate_weight)


def _mlp_parts(prefix: str, mlp: Any) -> Iterator[Part]:
    return _projections(prefix, mlp.linear_fc1.weight, mlp.linear_fc2.weight)


def _projections(prefix: str, gate_up: Any, down: Any) -> Iterator[Part]:
    yield Part(f"{prefix}.gate_proj.weight", gate_up, 0, lambda both: both.chunk(2, dim=-2)[0])
    yield Part(f"{prefix}.up_proj.weight", gate_up, 0, lambda both: both.chunk(2, dim=-2)[1])
    yield Part(f"{prefix}.down_proj.weight", down, 1)
