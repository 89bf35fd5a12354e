"""Defines what the forward pass, the backward pass and the back ends hand each other.

Each token's vocabulary is split into its target and the *others*. With z the logits over the temperature,

    others_lse = log Σ exp(z[j]) over j ≠ target        q[j] = exp(z[j] − others_lse)
    log_odds   = z[target] − others_lse                 logp = logsigmoid(log_odds)

so 1 − p keeps its relative precision when p is near 1, and the target's part of each gradient, which is most of it,
is added in fp32 and never passes through a 16-bit matrix.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

IGNORED_TARGET = -100
BAD_TARGET = f"target_ids must be in the vocabulary, or {IGNORED_TARGET} to be ignored."
# This stands in for infinity where a difference of two must not be NaN. As a target logit it marks an ignored token.
HUGE = 1e30
# No back end's tiles are narrower. Rows of exponentials are padded to it, which also aligns them.
NARROWEST_TILE = 128


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


class Head(NamedTuple):
    """Holds this rank's part of the output layer, without its padding rows."""

    weight: Tensor
    bias: Tensor | None
    inverse_temperature: float


class Kept(NamedTuple):
    """Holds what fast mode keeps for the backward pass: exps = exp(z − the tile's shift), with 0 at targets."""

    exps: Tensor  # [tokens, padded vocabulary]
    shifts: Tensor  # [tiles of the vocabulary, tokens], in the back end's own units and tile width

    @staticmethod
    def allocate(hidden: Tensor, vocab: int) -> "Kept":
        tokens, tiles = hidden.shape[0], ceil_div(vocab, NARROWEST_TILE)
        shifts = hidden.new_empty(tiles, tokens, dtype=torch.float32)
        return Kept(hidden.new_empty(tokens, tiles * NARROWEST_TILE), shifts)


class Scores(NamedTuple):
    """Holds the forward pass's result, with one number per token in each field."""

    log_odds: Tensor  # +inf for an ignored token
    others_entropy: Tensor | None  # −Σ q log q
    others_lse: Tensor
    columns: Tensor  # the target's row in this rank's head, or −1


class TokenGrads(NamedTuple):
    """Describes the logits' gradient: `target` at the target and q · (constant + linear · log q) elsewhere.

    A token without any gradient has HUGE for `others_lse`, so its q is 0, and −1 for its column.
    """

    target: Tensor
    constant: Tensor
    linear: Tensor | None
    log_odds: Tensor
    others_lse: Tensor
    columns: Tensor

    def of(self, rows: Tensor | None) -> "TokenGrads":
        if rows is None:
            return self
        return TokenGrads(*(None if field is None else field[rows] for field in self))  # type: ignore[arg-type]


class Backend(Protocol):
    """A back end implements the steps that touch a whole row. `rows`, where given, names each row's token."""

    @property
    def name(self) -> str: ...

    def target_logits(self, hidden: Tensor, head: Head, targets: Tensor, start: int | None) -> tuple[Tensor, Tensor]:
        """Returns each target's z (0 if another rank has it, HUGE if ignored) and its column.

        `start` is the id of a shard's first row. None means the whole head, where a missing target is an error.
        """

    def reduce_others(
        self, hidden: Tensor, head: Head, target_logits: Tensor, columns: Tensor, entropy: bool, kept: Kept | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns others_lse and others_entropy over this rank's head, and fills `kept`."""

    def token_grads(self, scores: Scores, head: Head, odds_grad: Tensor, entropy_grad: Tensor | None) -> TokenGrads:
        """Returns each token's gradient coefficients. They are zero where its log-odds are infinite."""

    def live_rows(self, token_grads: TokenGrads) -> tuple[Tensor, Tensor]:
        """Returns the tokens that have a gradient, padded with −1 to one row per token, and their count.

        Later tokens fill the gaps, so the fewest rows of kept exponentials move and none lands on one still needed.
        """

    def kept_to_grads(
        self, hidden: Tensor, kept: Kept, vocab: int, token_grads: TokenGrads, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Rewrites `kept.exps` so that row i, times scale[i], is the others' gradient of token rows[i].

        Returns scale and hidden[rows] · scale. A token either stays in its row or comes from one where `rows` is −1;
        what is returned for such a row means nothing.
        """

    def recompute_grads(
        self, hidden: Tensor, slab: Head, first_column: int, token_grads: TokenGrads, out: Tensor
    ) -> None:
        """Writes the others' gradient for a slab of the vocabulary."""

    def finish_hidden_grad(
        self,
        others: Tensor,
        scale: Tensor | None,
        weight: Tensor,
        token_grads: TokenGrads,
        rows: Tensor | None,
        out: Tensor,
    ) -> None:
        """Writes out[rows] = others · scale + the targets' part."""

    def add_target_grads(self, inputs: Tensor, token_grads: TokenGrads, out: Tensor) -> None:
        """Adds Σ token_grads.target · inputs over each column's tokens to `out`, in fp32 and in a fixed order."""
