"""Maps Hugging Face's tensors to views of Megatron's parameters. One table serves loading, syncing and export."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rollcall.fit.model_shape import ModelShape
from rollcall.spec.families import Experts
from rollcall_runner.models.hf_weights import HfWeights

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CHOICE_BIAS = "gate.e_score_correction_bias"  # it has no gradient, and is fp32 in any model


@dataclass(frozen=True)
class _Part:
    """Describes this rank's shard of a tensor. A name with {} stands for a stack of experts."""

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
        self._vocabulary = shape.vocabulary  # the checkpoint's; the model's may be padded for tensor parallelism
        self._groups = model.pg_collection
        own = [shape for part in self._exported_parts() for shape in self._whole_shapes(part)]
        self._stages: list[Any] = [own] * self._groups.pp.size()
        if len(self._stages) > 1:
            dist.all_gather_object(self._stages, own, self._groups.pp)

    def load(self, folder: Path) -> None:
        """Loads a checkpoint's weights. Each rank reads only its own shards."""
        stored = HfWeights(folder)
        stored.require(dict(shape for stage in self._stages for shape in stage))
        for part in self._parts():
            if "{}" in part.name:
                for number, view in enumerate(part.view, len(part.view) * self._groups.ep.rank()):
                    view.copy_(stored.read(part.name.format(number), 0, 0, len(view)))
                continue
            dim, length = part.split or 0, part.shape[part.split or 0]
            start = 0 if part.split is None else length * self._groups.tp.rank()
            name = _EMBEDDING if part.name == _HEAD and self._model.share_embeddings_and_output_weights else part.name
            tensor = stored.read(name, dim, start, length)
            if name in (_EMBEDDING, _HEAD):
                part.view.zero_()[: len(tensor)].copy_(tensor)
            else:
                part.view.copy_(tensor.reshape(part.view.shape))

    def whole_tensors(self, gradients: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields every tensor whole on every rank, one at a time. All ranks must read to the end, in step."""
        pipeline, like = self._groups.pp, next(self._model.parameters())
        dtype = like.main_grad.dtype if gradients else like.dtype
        for stage, shapes in enumerate(self._stages):
            if stage == pipeline.rank():
                tensors = (each for part in self._exported_parts(gradients) for each in self._gathered(part))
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

    def _gathered(self, part: _Part) -> Iterator[tuple[str, torch.Tensor]]:
        if "{}" in part.name:
            experts = (expert for stack in _from_each(part.view, self._groups.ep) for expert in stack)
            yield from ((part.name.format(number), expert) for number, expert in enumerate(experts))
            return
        tensor = part.view.reshape(part.shape)
        if part.split is not None and self._groups.tp.size() > 1:
            tensor = torch.cat(_from_each(tensor, self._groups.tp), part.split)
        yield part.name, tensor[: self._vocabulary] if part.name in (_EMBEDDING, _HEAD) else tensor

    def _whole_shapes(self, part: _Part) -> list[tuple[str, list[int]]]:
        shape = part.shape
        if "{}" in part.name:
            return [(part.name.format(number), shape[1:]) for number in range(shape[0] * self._groups.ep.size())]
        if part.split is not None:
            shape[part.split] *= self._groups.tp.size()
        return [(part.name, [self._vocabulary, shape[1]] if part.name in (_EMBEDDING, _HEAD) else shape)]

    def _exported_parts(self, gradients: bool = False) -> Iterator[_Part]:
        tied = self._model.share_embeddings_and_output_weights
        return (part for part in self._parts(gradients) if not (tied and part.name == _HEAD))

    def _parts(self, gradients: bool = False) -> Iterator[_Part]:
        def of(parameter: Any) -> torch.Tensor:
            if not gradients:
                return parameter.data
            return parameter.main_grad if parameter.requires_grad else torch.zeros_like(parameter)

        model, layers = self._model, self._model.decoder.layers
        if model.pre_process:
            yield _Part(_EMBEDDING, of(model.embedding.word_embeddings.weight), 0)
        for attention_layer, mlp_layer in zip(layers[::2], layers[1::2], strict=True):
            block = f"model.layers.{attention_layer.layer_number // 2}"
            yield _Part(f"{block}.input_layernorm.weight", of(attention_layer.input_layernorm.weight))
            yield from _attention_parts(f"{block}.self_attn", attention_layer.self_attention, of)
            yield _Part(f"{block}.post_attention_layernorm.weight", of(mlp_layer.pre_mlp_layernorm.weight))
            if self._family.experts and hasattr(mlp_layer.mlp, "experts"):
                yield from _expert_parts(f"{block}.mlp", mlp_layer.mlp, self._family.experts, of)
            else:
                yield from _mlp_parts(f"{block}.mlp", mlp_layer.mlp, of)
        if model.post_process:
            yield _Part("model.norm.weight", of(model.decoder.final_norm.weight))
            if model.output_layer.weight is not None:  # a tied head has a copy only on a later pipeline stage
                yield _Part(_HEAD, of(model.output_layer.weight), 0)


def _attention_parts(prefix: str, attention: Any, of: Any) -> Iterator[_Part]:
    config = attention.config
    rows = [config.kv_channels * count for count in (config.num_attention_heads // config.num_query_groups, 1, 1)]
    for kind in ("weight", "bias") if config.add_qkv_bias else ("weight",):
        # Megatron stores, for each key-value head in turn, its queries, its key and its value.
        groups = of(getattr(attention.linear_qkv, kind)).unflatten(0, (-1, sum(rows)))
        for letter, view in zip("qkv", groups.split(rows, dim=1), strict=True):
            yield _Part(f"{prefix}.{letter}_proj.{kind}", view, 0, grouped=True)
    if config.qk_layernorm:
        yield _Part(f"{prefix}.q_norm.weight", of(attention.q_layernorm.weight))
        yield _Part(f"{prefix}.k_norm.weight", of(attention.k_layernorm.weight))
    yield _Part(f"{prefix}.o_proj.weight", of(attention.linear_proj.weight), 1)


def _expert_parts(prefix: str, layer: Any, experts: Experts, of: Any) -> Iterator[_Part]:
    yield _Part(f"{prefix}.gate.weight", of(layer.router.weight))
    if experts.sigmoid:
        yield _Part(f"{prefix}.{_CHOICE_BIAS}", of(layer.router.choice_bias))
    yield from _projections(f"{prefix}.experts.{{}}", of(layer.experts.gate_up), of(layer.experts.down))
    if experts.shared_inner:
        yield from _mlp_parts(f"{prefix}.{experts.shared_name}", layer.shared_experts, of)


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
