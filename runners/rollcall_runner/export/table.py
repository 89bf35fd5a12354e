"""Says where each of Hugging Face's tensors lies in a checkpoint, whose names are Megatron's.

`training/model/weights.py` has the same table for a live model, and a test holds the two together for every family.
A tensor that is not known here stops the export.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rollcall.fit.model_shape import ModelShape
from rollcall.spec.families import DeltaNet
from rollcall_runner.export.pieces import WholeTensor
from rollcall_runner.export.writing import BLOCK_BYTES, Planned
from rollcall_runner.models.adapter_files import factor_name
from rollcall_runner.models.weight_files import HEAD

STORED_EMBEDDING, STORED_HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_RENAMED = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.A_log": "linear_attn.A_log",
    "self_attention.dt_bias": "linear_attn.dt_bias",
    "self_attention.norm.weight": "linear_attn.norm.weight",
    "self_attention.out_proj.weight": "linear_attn.out_proj.weight",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.choice_bias": "mlp.gate.e_score_correction_bias",
}


class Mismatch(Exception):
    """The checkpoint is not of the model that config.json describes. The argument says how."""


class _Part(NamedTuple):
    name: str
    rows: Sequence[range] | None = None  # None for all
    expert: int | None = None


def planned_tensors(stored: Mapping[str, WholeTensor], model: ModelShape) -> list[Planned]:
    blocks = len({int(found[1]) // 2 for found in map(_LAYER.fullmatch, stored) if found})
    rows, hidden = stored[STORED_EMBEDDING].shape
    if (blocks, hidden) != (model.layers, model.hidden) or rows < model.vocabulary:
        raise Mismatch(f"it has {blocks} layers of width {hidden}, and at most {rows:,} tokens")
    return [_planned(its, part) for key, its in stored.items() for part in _parts(key, its.shape, model)]


def stored_factors(stored: Mapping[str, WholeTensor], model: ModelShape) -> Iterator[tuple[str, np.ndarray]]:
    """Reads the bits of each projection's two factors. B has its weight's rows, and A a rank's for each projection."""
    for owner in (key.removesuffix(".lora_B") for key in stored if key.endswith(".lora_B")):
        a, b = (whole.read(0, whole.shape[0]) for whole in (stored[f"{owner}.lora_{letter}"] for letter in "AB"))
        weight = owner.replace(".adapters.", ".") if ".adapters." in owner else f"{owner}.weight"
        for number, part in enumerate(_parts(weight, b.shape, model)):
            own_a, own_b = (a[number * b.shape[1] :][: b.shape[1]], b)
            if part.expert is not None:
                own_a, own_b = a[part.expert], b[part.expert]
            yield factor_name(part.name, "A"), own_a
            yield factor_name(part.name, "B"), own_b[np.concatenate(part.rows)] if part.rows else own_b


def _parts(key: str, shape: Sequence[int], model: ModelShape) -> Iterator[_Part]:
    if key in (STORED_EMBEDDING, STORED_HEAD):  # tensor parallelism may have padded the vocabulary
        yield _Part(HEAD if key == STORED_HEAD else model.family.embedding, [range(model.vocabulary)])
    elif key == "decoder.final_norm.weight":
        yield _Part(f"{model.family.prefix}.norm.weight")
    elif (found := _LAYER.fullmatch(key)) and (parts := list(_of_block(found[2], shape, model))):
        block = int(found[1]) // 2  # attention and the MLP are a layer each
        yield from (part._replace(name=f"{model.family.prefix}.layers.{block}.{part.name}") for part in parts)
    else:
        raise Mismatch(f"it has the tensor {key}, which this Rollcall does not know")


def _of_block(name: str, shape: Sequence[int], model: ModelShape) -> Iterator[_Part]:
    shared = model.family.experts.shared_name if model.family.experts else ""
    if name in _RENAMED:
        yield _Part(_RENAMED[name])
    elif name in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"):
        yield from _attention(name.rpartition(".")[2], shape[0], model)
    elif name in ("self_attention.in_proj.weight", "self_attention.conv1d") and model.family.delta_net:
        yield from _delta_net(name.endswith("conv1d"), shape[0], model.family.delta_net)
    elif found := re.fullmatch(r"mlp\.(shared_experts\.)?linear_fc([12])\.weight", name):
        prefix = f"mlp.{shared}" if found[1] else "mlp"
        yield from _gate_and_up(prefix, shape[0]) if found[2] == "1" else [_Part(f"{prefix}.down_proj.weight")]
    elif name == "mlp.experts.gate_up":
        yield from (part for each in range(shape[0]) for part in _gate_and_up(f"mlp.experts.{each}", shape[1], each))
    elif name == "mlp.experts.down":
        yield from (_Part(f"mlp.experts.{each}.down_proj.weight", expert=each) for each in range(shape[0]))


def _attention(kind: str, rows: int, model: ModelShape) -> Iterator[_Part]:
    """Splits a fused attention tensor into Hugging Face's three.

    Megatron stores, for each key-value head in turn, its queries, its key and its value.
    """
    if rows != model.qkv_width:
        raise Mismatch(f"its attention has {rows} rows of queries, keys and values")
    group, start = rows // model.kv_heads, 0
    queries = model.heads // model.kv_heads * (1 + model.family.gated_attention)
    for letter, heads in zip("qkv", (queries, 1, 1), strict=True):
        size = heads * model.head_size
        yield _Part(f"self_attn.{letter}_proj.{kind}", [range(at, at + size) for at in range(start, rows, group)])
        start += size


def _delta_net(is_convolution: bool, rows: int, net: DeltaNet) -> Iterator[_Part]:
    """Splits a delta net's fused tensor into Hugging Face's.

    Each key head has its own rows of every section. The convolution has only the first three.
    """
    sizes = net.sections[:3] if is_convolution else net.sections
    if rows != net.key_heads * sum(sizes):
        raise Mismatch(f"its delta net has {rows} rows")
    sections = [
        [range(at, at + size) for at in range(sum(sizes[:number]), rows, sum(sizes))]
        for number, size in enumerate(sizes)
    ]
    joined = [its for section in sections[:3] for its in section]
    yield _Part(f"linear_attn.{'conv1d' if is_convolution else 'in_proj_qkv'}.weight", joined)
    for letter, section in zip("zba", sections[3:], strict=False):
        yield _Part(f"linear_attn.in_proj_{letter}.weight", section)


def _gate_and_up(prefix: str, rows: int, expert: int | None = None) -> Iterator[_Part]:
    yield _Part(f"{prefix}.gate_proj.weight", [range(rows // 2)], expert)
    yield _Part(f"{prefix}.up_proj.weight", [range(rows // 2, rows)], expert)


def _planned(tensor: WholeTensor, part: _Part) -> Planned:
    length, *row = tensor.shape[part.expert is not None :]
    ranges, row_bytes = part.rows or [range(length)], math.prod(row) * tensor.kind.width
    most = max(1, BLOCK_BYTES // row_bytes)
    blocks = (tensor.read(at, min(at + most, its.stop), part.expert).data for its in ranges for at in its[::most])
    length = sum(map(len, ranges))
    return Planned(part.name, tensor.kind.in_safetensors, [length, *row], length * row_bytes, blocks)
