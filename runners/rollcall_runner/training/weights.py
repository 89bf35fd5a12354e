"""Hugging Face's tensors as views of Megatron's parameters: one table serves loading, syncing and export."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rollcall_runner.hf_weights import HfWeights


def load_hf_weights(model: Any, folder: Path) -> None:
    stored = HfWeights(folder)
    stored.require({name: _hf_shape(name, view) for name, view in _views(model)})
    for name, view in _views(model):
        view.copy_(stored[name].view(view.shape))


def hf_weights(model: Any, gradients: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """One tensor at a time; most are views, valid until the next update."""
    for name, view in _views(model, gradients):
        yield name, view.reshape(_hf_shape(name, view))


def _hf_shape(name: str, view: torch.Tensor) -> list[int]:
    grouped = name.split(".")[-2] in ("q_proj", "k_proj", "v_proj")
    return [view.shape[0] * view.shape[1], *view.shape[2:]] if grouped else list(view.shape)


def _views(model: Any, gradients: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    def of(parameter: Any) -> torch.Tensor:
        return parameter.main_grad if gradients else parameter.data

    config, layers = model.config, model.decoder.layers
    heads_per_group = config.num_attention_heads // config.num_query_groups
    qkv_rows = [heads_per_group * config.kv_channels, config.kv_channels, config.kv_channels]

    yield "model.embed_tokens.weight", of(model.embedding.word_embeddings.weight)
    for index, (attention_layer, mlp_layer) in enumerate(zip(layers[::2], layers[1::2], strict=True)):
        block, attention, mlp = f"model.layers.{index}", attention_layer.self_attention, mlp_layer.mlp
        yield f"{block}.input_layernorm.weight", of(attention_layer.input_layernorm.weight)
        for kind in ("weight", "bias") if config.add_qkv_bias else ("weight",):
            # Megatron stores, for each key-value head in turn, its queries, its key and its value.
            groups = of(getattr(attention.linear_qkv, kind)).unflatten(0, (config.num_query_groups, -1))
            for letter, part in zip("qkv", groups.split(qkv_rows, dim=1), strict=True):
                yield f"{block}.self_attn.{letter}_proj.{kind}", part
        if config.qk_layernorm:
            yield f"{block}.self_attn.q_norm.weight", of(attention.q_layernorm.weight)
            yield f"{block}.self_attn.k_norm.weight", of(attention.k_layernorm.weight)
        yield f"{block}.self_attn.o_proj.weight", of(attention.linear_proj.weight)
        yield f"{block}.post_attention_layernorm.weight", of(mlp_layer.pre_mlp_layernorm.weight)
        gate, up = of(mlp.linear_fc1.weight).chunk(2)
        yield f"{block}.mlp.gate_proj.weight", gate
        yield f"{block}.mlp.up_proj.weight", up
        yield f"{block}.mlp.down_proj.weight", of(mlp.linear_fc2.weight)
    yield "model.norm.weight", of(model.decoder.final_norm.weight)
    if not model.share_embeddings_and_output_weights:
        yield "lm_head.weight", of(model.output_layer.weight)
