"""A model's dimensions and parameter counts, from its config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollcall.spec.families import FAMILIES, Family


class ModelShape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int  # of the MLP, or of one expert
    experts: int  # 0 in a dense model
    experts_per_token: int
    vocabulary: int
    tied: bool
    family: Family

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> ModelShape:
        """Raises ValueError, which names the key, where a dimension is missing or no positive integer."""

        def size(*keys: str, default: int | None = None) -> int:
            value = next((config[key] for key in keys if config.get(key) is not None), default)
            if type(value) is not int or value < 1:
                raise ValueError(f"its config.json has no valid `{keys[0]}`")
            return value

        family = FAMILIES.get(str(config.get("model_type")), Family())
        is_moe = family.has_experts
        hidden, heads = size("hidden_size"), size("num_attention_heads")
        return cls(
            layers=size("num_hidden_layers"),
            hidden=hidden,
            heads=heads,
            kv_heads=size("num_key_value_heads", default=heads),
            head_size=size("head_dim", default=hidden // heads),
            inner=size("moe_intermediate_size" if is_moe else "intermediate_size"),
            experts=size("num_experts", "num_local_experts") if is_moe else 0,
            experts_per_token=size("num_experts_per_tok") if is_moe else 0,
            vocabulary=size("vocab_size"),
            tied=bool(config.get("tie_word_embeddings")),
            family=family,
        )

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def block_without_experts(self) -> int:
        attention = self.hidden * (self.qkv_width + self.heads * self.head_size)
        return attention + self.hidden * (self.experts or 3 * self.inner)

    @property
    def block_experts(self) -> int:
        return self.experts * 3 * self.hidden * self.inner

    @property
    def parameters(self) -> int:
        """The count leaves out norms and biases, which are under a thousandth."""
        return self.layers * (self.block_without_experts + self.block_experts) + self.embedding * (2 - self.tied)
