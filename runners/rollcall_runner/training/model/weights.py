"""Maps Hugging Face's tensors to views of Megatron's parameters. One table serves loading, syncing and export."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rollcall.fit.model_shape import ModelShape
from rollcall.spec.families import DeltaNet, Experts
from rollcall_runner.models.hf_weights import HfWeights

_HEAD = "lm_head.weight"
_CHOICE_BIAS = "gate.e_score_correction_bias"  # it has no gradient, and is fp32 in any model


@dataclass(frozen=True)
class _Part:
    """Describes this rank's shard of a tensor. A name with {} stands for a stack of experts.

    Parts of one name that follow each other make up its rows, and tensor parallelism cuts each of them.
    """

    name: str
    view: torch.Tensor
    split: int | None = None  # the dimension that tensor parallelism cuts
    grouped: bool = False  # its rows come in one block for each key-value head

    @property
    def shape(self) -> list[int]:
        shape = list(self.view.shape)
        return [math.prod(shape[:2]), *shape[2:]] if self.grouped else shape


class WeightMap:
    def __init__(self, model: Any, shape: ModelShape) -> None:
        self._model = model
        self._family = shape.family
        self._ends = (shape.family.embedding, _HEAD)
        self._vocabulary = shape.vocabulary  # the checkpoint's; the model's may be padded for tensor parallelism
        self._groups = model.pg_collection
        own = [shape for parts in self._exported_parts() for shape in self._whole_shapes(parts)]
        self._stages: list[Any] = [own] * self._groups.pp.size()
        if len(self._stages) > 1:
            dist.all_gather_object(self._stages, own, self._groups.pp)

    def load(self, folder: Path) -> None:
        """Loads a checkpoint's weights. Each rank reads only its own shards."""
        stored = HfWeights(folder)
        stored.require(dict(shape for stage in self._stages for shape in stage))
        read: dict[str, int] = collections.defaultdict(int)  # the rows of a tensor that its earlier parts have
        for part in self._parts():
            if "{}" in part.name:
                for number, view in enumerate(part.view, len(part.view) * self._groups.ep.rank()):
                    view.copy_(stored.read(part.name.format(number), 0, 0, len(view)))
                continue
            dim, length = part.split or 0, part.shape[part.split or 0]
            start = 0 if part.split is None else read[part.name] + length * self._groups.tp.rank()
            read[part.name] += length * self._groups.tp.size()
            is_tied = part.name == _HEAD and self._model.share_embeddings_and_output_weights
            tensor = stored.read(self._family.embedding if is_tied else part.name, dim, start, length)
            if part.name in self._ends:
                part.view.zero_()[: len(tensor)].copy_(tensor)
            else:
                part.view.copy_(tensor.reshape(part.view.shape))

    def whole_tensors(self, gradients: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields every tensor whole on every rank, one at a time. All ranks must read to the end, in step."""
        pipeline, like = self._groups.pp, next(self._model.parameters())
        dtype = like.main_grad.dtype if gradients else like.dtype
        for stage, shapes in enumerate(self._stages):
            if stage == pipeline.rank():
                tensors = (each for parts in self._exported_parts(gradients) for each in self._gathered(parts))
            else:
                tensors = (
                    (name, like.new_empty(shape, dtype=torch.float32 if name.endswith(_CHOICE_BIAS) else dtype))
                    for name, shape in shapes
                )
            for name, tensor in tensors:
                if pipeline.size() > 1:
                    tensor = tensor.contiguous()
                    dist.broadcast(tensor, group=pipeline, group_src=stage)
                yield name, tensor

    def _gathered(self, parts: list[_Part]) -> Iterator[tuple[str, torch.Tensor]]:
        name = parts[0].name
        if "{}" in name:
            experts = (expert for stack in _from_each(parts[0].view, self._groups.ep) for expert in stack)
            yield from ((name.format(number), expert) for number, expert in enumerate(experts))
            return
        tensor = torch.cat(list(map(self._whole, parts))) if parts[1:] else self._whole(parts[0])
        yield name, tensor[: self._vocabulary] if name in self._ends else tensor

    def _whole(self, part: _Part) -> torch.Tensor:
        tensor = part.view.reshape(part.shape)
        if part.split is None or self._groups.tp.size() == 1:
            return tensor
        return torch.cat(_from_each(tensor, self._groups.tp), part.split)

    def _whole_shapes(self, parts: list[_Part]) -> list[tuple[str, list[int]]]:
        part, shape = parts[0], [sum(each.shape[0] for each in parts), *parts[0].shape[1:]]
        if "{}" in part.name:
            return [(part.name.format(number), shape[1:]) for number in range(shape[0] * self._groups.ep.size())]
        if part.split is not None:
            shape[part.split] *= self._groups.tp.size()
        return [(part.name, [self._vocabulary, shape[1]] if part.name in self._ends else shape)]

    def _exported_parts(self, gradients: bool = False) -> Iterator[list[_Part]]:
        """Yields the parts of each tensor."""
        tied = self._model.share_embeddings_and_output_weights
        tensors = itertools.groupby(self._parts(gradients), lambda part: part.name)
        return (list(parts) for name, parts in tensors if not (tied and name == _HEAD))

    def _parts(self, gradients: bool = False) -> Iterator[_Part]:
        def of(parameter: Any) -> torch.Tensor:
            if not gradients:
                return parameter.data
            return parameter.main_grad if parameter.requires_grad else torch.zeros_like(parameter)

        model, layers = self._model, self._model.decoder.layers
        if model.pre_process:
            yield _Part(self._family.embedding, of(model.embedding.word_embeddings.weight), 0)
        for attention_layer, mlp_layer in zip(layers[::2], layers[1::2], strict=True):
            block = f"{self._family.prefix}.layers.{attention_layer.layer_number // 2}"
            yield _Part(f"{block}.input_layernorm.weight", of(attention_layer.input_layernorm.weight))
            if (net := self._family.delta_net) and attention_layer.layer_number // 2 in net.blocks:
                yield from _delta_net_parts(f"{block}.linear_attn", attention_layer.self_attention, net, of)
            else:
                yield from _attention_parts(f"{block}.self_attn", attention_layer.self_attention, of)
            yield _Part(f"{block}.post_attention_layernorm.weight", of(mlp_layer.pre_mlp_layernorm.weight))
            if self._family.experts and hasattr(mlp_layer.mlp, "experts"):
                yield from _expert_parts(f"{block}.mlp", mlp_layer.mlp, self._family.experts, of)
            else:
                yield from _mlp_parts(f"{block}.mlp", mlp_layer.mlp, of)
        if model.post_process:
            yield _Part(f"{self._family.prefix}.norm.weight", of(model.decoder.final_norm.weight))
            if model.output_layer.weight is not None:  # a tied head has a copy only on a later pipeline stage
                yield _Part(_HEAD, of(model.output_layer.weight), 0)


def _attention_parts(prefix: str, attention: Any, of: Any) -> Iterator[_Part]:
    config = attention.config
    queries = config.num_attention_heads // config.num_query_groups * (1 + config.attention_output_gate)
    rows = [config.kv_channels * count for count in (queries, 1, 1)]
    for kind in ("weight", "bias") if config.add_qkv_bias else ("weight",):
        # Megatron stores, for each key-value head in turn, its queries, its key and its value.
        groups = of(getattr(attention.linear_qkv, kind)).unflatten(0, (-1, sum(rows)))
        for letter, view in zip("qkv", groups.split(rows, dim=1), strict=True):
            yield _Part(f"{prefix}.{letter}_proj.{kind}", view, 0, grouped=True)
    if config.qk_layernorm:
        yield _Part(f"{prefix}.q_norm.weight", of(attention.q_layernorm.weight))
        yield _Part(f"{prefix}.k_norm.weight", of(attention.k_layernorm.weight))
    yield _Part(f"{prefix}.o_proj.weight", of(attention.linear_proj.weight), 1)


def _delta_net_parts(prefix: str, layer: Any, net: DeltaNet, of: Any) -> Iterator[_Part]:
    projections = [f"in_proj_{name}" for name in ("qkv", "qkv", "qkv", "z", "b", "a")]
    for weight, names in ((layer.in_proj.weight, projections), (layer.conv1d, ["conv1d"] * 3)):
        rows = list(net.sections[: len(names)])
        for name, view in zip(names, of(weight).unflatten(0, (-1, sum(rows))).split(rows, dim=1), strict=True):
            yield _Part(f"{prefix}.{name}.weight", view, 0, grouped=True)
    yield _Part(f"{prefix}.A_log", of(layer.A_log), 0)
    yield _Part(f"{prefix}.dt_bias", of(layer.dt_bias), 0)
    yield _Part(f"{prefix}.norm.weight", of(layer.norm.weight))
    yield _Part(f"{prefix}.out_proj.weight", of(layer.out_proj.weight), 1)


def _expert_parts(prefix: str, layer: Any, experts: Experts, of: Any) -> Iterator[_Part]:
    yield _Part(f"{prefix}.gate.weight", of(layer.router.weight))
    if experts.sigmoid:
        yield _Part(f"{prefix}.{_CHOICE_BIAS}", of(layer.router.choice_bias))
    yield from _projections(f"{prefix}.experts.{{}}", of(layer.experts.gate_up), of(layer.experts.down))
    if experts.shared_inner:
        yield from _mlp_parts(f"{prefix}.{experts.shared_name}", layer.shared_experts, of)
    if experts.shared_gate:
        yield _Part(f"{prefix}.{experts.shared_name}_gate.weight", of(layer.shared_experts.gate_weight))


def _mlp_parts(prefix: str, mlp: Any, of: Any) -> Iterator[_Part]:
    return _projections(prefix, of(mlp.linear_fc1.weight), of(mlp.linear_fc2.weight))


def _projections(prefix: str, gate_up: torch.Tensor, down: torch.Tensor) -> Iterator[_Part]:
    gate, up = gate_up.chunk(2, dim=-2)
    yield _Part(f"{prefix}.gate_proj.weight", gate, 0)
    yield _Part(f"{prefix}.up_proj.weight", up, 0)
    yield _Part(f"{prefix}.down_proj.weight", down, 1)


def _from_each(tensor: torch.Tensor, group: Any) -> list[torch.Tensor]:
    if group.size() == 1:
        return [tensor]
    parts = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group)
    return parts
