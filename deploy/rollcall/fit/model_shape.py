"""A model's dimensions and parameter counts, from its config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollcall.spec.families import Family, family_of, text_config


class ModelShape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    dense_inner: int  # of a plain MLP; 0 where all blocks have experts
    vocabulary: int
    tied: bool
    family: Family

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> ModelShape:
        """Raises ValueError, which names the key, where a dimension is missing or no positive integer."""
        size, family = text_config(config).size, family_of(config)
        hidden, heads = size("hidden_size"), size("num_attention_heads")
        return cls(
            layers=size("num_hidden_layers"),
            hidden=hidden,
            heads=heads,
            kv_heads=size("num_key_value_heads", default=heads),
            head_size=size("head_dim", default=hidden // heads),
            dense_inner=size("intermediate_size") if not family.experts or family.experts.first_block else 0,
            vocabulary=size("vocab_size"),
            tied=bool(config.get("tie_word_embeddings")),
            family=family,
        )

    @property
    def experts(self) -> int:
        return self.family.experts.total if self.family.experts else 0

    @property
    def experts_per_token(self) -> int:
        return self.family.experts.per_token if self.family.experts else 0

    @property
    def inner(self) -> int:
        """Counts the units of the MLP, or of one expert."""
        return self.family.experts.inner if self.family.experts else self.dense_inner

    @property
    def shared_inner(self) -> int:
        return self.family.experts.shared_inner if self.family.experts else 0

    @property
    def expert_blocks(self) -> int:
        """Counts the blocks that have experts. They are the last ones."""
        return max(self.layers - self.family.experts.first_block, 0) if self.family.experts else 0

    @property
    def attention_blocks(self) -> int:
        return self.layers - (len(self.family.delta_net.blocks) if self.family.delta_net else 0)

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def qkv_width(self) -> int:
        return (self.heads * (1 + self.family.gated_attention) + 2 * self.kv_heads) * self.head_size

    @property
    def block_without_experts(self) -> float:
        """Gives the mean over the blocks, with routers and shared experts."""
        attention = self.attention_blocks * (self.qkv_width + self.heads * self.head_size)
        mlps = (self.layers - self.expert_blocks) * 3 * self.dense_inner
        gate = bool(self.family.experts and self.family.experts.shared_gate)
        total = self.hidden * (attention + mlps + self.expert_blocks * (self.experts + 3 * self.shared_inner + gate))
        if net := self.family.delta_net:
            convolution = net.key_heads * sum(net.sections[:3]) * net.taps
            total += len(net.blocks) * (self.hidden * (net.width + net.value_width) + convolution)
        return total / self.layers

    @property
    def attention_activations(self) -> float:
        """Counts the numbers that attention or a delta net keeps for a token, as a mean over the blocks."""
        outputs = self.heads * self.head_size * (1 + self.family.gated_attention)
        total = self.attention_blocks * (self.qkv_width * (1 + self.family.qk_norm) + outputs)
        if net := self.family.delta_net:  # its projection before and after the convolution, a chunk's matrix, 2 outputs
            total += len(net.blocks) * (2 * net.width + 64 * net.value_heads + 2 * net.value_width)
        return total / self.layers

    @property
    def delta_rule_activations(self) -> float:
        """Counts the fp32 numbers that the backward pass of the delta rule in plain PyTorch holds for a token."""
        if not (net := self.family.delta_net):
            return 0
        states = net.key_size * net.value_size / 64  # one for each chunk
        return net.value_heads * (8 * net.key_size + 7 * net.value_size + 10 * 64 + 4 * states)

    @property
    def block_experts(self) -> int:
        return self.experts * 3 * self.hidden * self.inner

    @property
    def parameters(self) -> int:
        """The count leaves out norms and biases, which are under a thousandth."""
        blocks = round(self.layers * self.block_without_experts) + self.expert_blocks * self.block_experts
        return blocks + self.embedding * (2 - self.tied)

    @property
    def carried_parameters(self) -> int:
        """Counts what is not trained, but exported: the vision tower, and the blocks for speculative decoding."""
        mlp = self.experts + 3 * self.shared_inner if self.experts else 3 * self.dense_inner
        rows = self.qkv_width + self.heads * self.head_size + mlp + 2 * self.hidden  # the last mix in the next token
        return self.family.tower_parameters + self.family.draft_blocks * (self.hidden * rows + self.block_experts)
