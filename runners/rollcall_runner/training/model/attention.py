"""Implements attention for Megatron's layers, whose own takes packed sequences only with Transformer Engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.fusions.fused_qkv_qknorm_rope import fused_qkv_qknorm_rope
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from torch.nn.functional import scaled_dot_product_attention

from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.context_parallel import by_heads, by_tokens
from rollcall_runner.training.model.attention_passes import MergedPasses, Pass, Runs, has_flash
from rollcall_runner.training.model.fusing import fused
from rollcall_runner.training.model.norms import RMSNorm

_States = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # query, key, value: [tokens, heads, head size]


@dataclass
class Packing(PackedSeqParams):
    """Says where each token of a packed micro-batch belongs. Megatron hands it to every attention layer."""

    cos: Any = None  # [tokens, 1, width], as is sin; RoPE turns only so many of a head's numbers
    sin: Any = None
    angles: Any = None  # [tokens, width]; None where cos and sin are scaled, as by YaRN
    passes: Any = None  # which keys each query reads
    routes: Any = None  # the experts to replay: [tokens, blocks, top k]

    @classmethod
    def of(cls, batch: MicroBatch, rope: Any, window: int | None, like: torch.Tensor) -> Packing:
        runs = Runs.of(0, batch.lengths, like.device)
        passes = [Pass(runs, runs, is_causal=True, window=window if window and window < runs.longest else None)]
        if batch.readers:
            prompts = Runs.of(0, batch.lengths[: len(batch.readers)], like.device)
            passes.append(Pass(Runs.of(prompts.rows.stop, batch.readers, like.device), prompts, is_causal=False))
        cos, sin = rope(like, batch.positions[None])
        return cls(
            qkv_format="thd",
            cu_seqlens_q=runs.starts,
            cu_seqlens_kv=runs.starts,
            max_seqlen_q=runs.longest,
            max_seqlen_kv=runs.longest,
            cos=cos[0, :, None],
            sin=sin[0, :, None],
            angles=batch.positions[:, None] * rope.inv_freq.repeat(2) if rope.attention_scaling == 1 else None,
            passes=passes,
            routes=batch.routes,
        )


class PackedSelfAttention(SelfAttention):
    """Wraps Megatron's weights and projections around one fused pass for the split, the norms and RoPE."""

    def forward(self, hidden_states: torch.Tensor, *, packed_seq_params: Packing, **_: Any) -> Any:
        mixed, _bias = self.linear_qkv(hidden_states)
        mixed = mixed.view(len(mixed), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        output = self.core_attention(*self._states(mixed, packed_seq_params), packed_seq_params)
        if self.config.attention_output_gate:  # each query head is followed by its gate
            output = output * mixed[:, :, 1:-2:2].sigmoid().flatten(1, 2)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def _states(self, mixed: torch.Tensor, packing: Packing) -> _States:
        """Splits `mixed` into queries, keys and values, which it holds for each token and key-value head."""
        norms, (_, _, heads, size) = (self.q_layernorm, self.k_layernorm), mixed.shape
        turns_all = packing.angles is not None and packing.angles.shape[1] == size
        is_qwen3s = type(norms[0]) is RMSNorm and turns_all and not self.config.attention_output_gate
        if not (has_flash(mixed) and is_qwen3s and size.bit_count() == 1):  # all that Megatron's kernel takes
            stride = 1 + self.config.attention_output_gate
            return fused(_split_and_rotate, [mixed, packing.cos, packing.sin], norms, stride)
        weights, eps = (norm.weight for norm in norms), self.config.layernorm_epsilon
        query, key, value = fused_qkv_qknorm_rope(
            mixed.flatten(2).unsqueeze(1), packing.angles, None, *weights, heads - 2, eps
        )
        return query.squeeze(1), key.squeeze(1), value.squeeze(1)


class PackedAttention(torch.nn.Module):
    """Computes the attention that a micro-batch's passes describe."""

    def __init__(self, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._context = pg_collection.cp

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, packing: Packing) -> Any:
        query, key, value = (by_heads(states, self._context) for states in (query, key, value))
        return by_tokens(attend(query, key, value, packing.passes), self._context)


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, passes: list[Pass]) -> Any:
    if has_flash(query) or len(passes) > 1 or passes[0].window:
        return MergedPasses.apply(query, key, value, passes)
    runs = passes[0].queries
    # Padding follows each run, so the causal mask hides it.
    rows = (torch.arange(runs.longest) < torch.tensor(runs.lengths)[:, None]).flatten().nonzero()[:, 0].to(query.device)
    padded = [_pad(states, runs, rows) for states in (query, key, value)]
    output = scaled_dot_product_attention(padded[0], padded[1], padded[2], is_causal=True, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, rows)


def _split_and_rotate(
    mixed: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, norms: tuple[Any, Any], stride: int
) -> _States:
    def turned(states: torch.Tensor) -> torch.Tensor:
        first, second = states.chunk(2, dim=-1)
        return torch.addcmul(states * cos, torch.cat((-second, first), dim=-1), sin)

    def placed(states: torch.Tensor, norm: Any) -> torch.Tensor:
        states = states if norm is None else norm(states)
        if (width := cos.shape[2]) < states.shape[2]:
            return torch.cat((turned(states[..., :width]), states[..., width:]), dim=-1)
        return turned(states)

    query, key, value = mixed.split([mixed.shape[2] - 2, 1, 1], dim=2)
    query, key, value = (part.flatten(1, 2) for part in (query[:, :, ::stride], key, value))
    return placed(query, norms[0]), placed(key, norms[1]), value.contiguous()


def _pad(states: torch.Tensor, runs: Runs, rows: torch.Tensor) -> torch.Tensor:
    grid = states.new_zeros(len(runs.lengths) * runs.longest, *states.shape[1:]).index_copy(0, rows, states)
    return grid.unflatten(0, (-1, runs.longest)).transpose(1, 2)
