"""Defines what a family's file says about a model, and how it reads config.json."""

from __future__ import annotations

from typing import Any, NamedTuple


class Config(dict[str, Any]):
    """Holds a config.json. A key that it lacks must get the default of transformers' own class."""

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """Reads the first of `keys` that is set."""
        value = next((self[key] for key in keys if self.get(key) is not None), default)
        if type(value) is not int or value < least:
            raise ValueError(f"its config.json has no valid `{keys[0]}`")
        return value

    def factor(self, key: str) -> float:
        if type(value := self.get(key, 1.0)) not in (int, float):
            raise ValueError(f"its config.json has no valid `{key}`")
        return float(value)


class SigmoidRouting(NamedTuple):
    """Scores each expert on its own, and chooses within the best groups, by the scores plus a fixed bias."""

    groups: int
    groups_per_token: int
    scale: float


class Experts(NamedTuple):
    total: int
    per_token: int
    inner: int
    are_normalised: bool  # the weights of a token's experts sum to 1
    sigmoid: SigmoidRouting | None = None  # in place of a softmax
    first_block: int = 0  # those before it have a plain MLP
    shared_inner: int = 0  # of an MLP that all tokens go through as well
    shared_name: str = "shared_experts"
    shared_gate: bool = False  # a sigmoid scales its output for each token
    may_be_stacked: bool = False  # a checkpoint may hold a block's experts in two tensors


class DeltaNet(NamedTuple):
    """Describes the gated delta nets that some blocks have in place of attention."""

    blocks: frozenset[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution

    @property
    def sections(self) -> tuple[int, ...]:
        """Counts a key head's rows of the input projection: query, key, values, output gates, betas and steps."""
        heads = self.value_heads // self.key_heads
        return self.key_size, self.key_size, heads * self.value_size, heads * self.value_size, heads, heads

    @property
    def width(self) -> int:
        return self.key_heads * sum(self.sections)

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size


class Family(NamedTuple):
    """Says how a model differs from Llama. What it does not claim is off."""

    qkv_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False  # each query head has a second, whose sigmoid scales its output
    zero_centred_norms: bool = False
    delta_net: DeltaNet | None = None
    window: int | None = None  # the most keys that a query reads, its own included
    experts: Experts | None = None
    prefix: str = "model"  # of the language model's tensors, but for its head
    carried: tuple[str, ...] = ()  # how the names begin of tensors that are not trained, and are exported as they came
    draft_blocks: int = 0  # among those: blocks with attention, for speculative decoding
    tower_parameters: int = 0  # among those: the vision tower's matrices
    engine_flags: tuple[str, ...] = ()  # vLLM's
    takes: tuple[str, ...] = ()  # keys of config.json that are refused in other families
    refuses: tuple[str, ...] = ()  # further keys that must not be set

    @property
    def embedding(self) -> str:
        return f"{self.prefix}.embed_tokens.weight"
