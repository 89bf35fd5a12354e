"""The backward pass on any back end: two plain matrix products over the tokens that have a gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rollcall_kernels.state import HUGE, NARROWEST_TILE, Backend, Head, Kept, Scores, Slopes, ceil_div

# Lean mode recomputes this much at a time, but no fewer columns: each slab reads and writes the fp32 hidden gradient.
SLAB_BYTES = 192 * 2**20
SLAB_COLUMNS = 4096
# Counting the tokens that have a gradient stalls a card for some 0.1 ms. Below this many multiply-adds a product
# (about 0.7 ms on an H100), skipping the rest could not earn that back.
WORTH_A_SYNC = 2**38


class HeadGrads(NamedTuple):
    """Where the head's gradients go; None for a frozen part. Both may have padding rows, which are left alone."""

    weight: Tensor | None
    bias: Tensor | None  # fp32, always added to
    add_to_weight: bool


def slopes_of(scores: Scores, head: Head, odds_grad: Tensor, entropy_grad: Tensor | None) -> Slopes:
    certain = scores.log_odds == torch.inf  # ignored tokens among them, whatever gradient arrives for those
    target = (odds_grad * head.inverse_temperature).masked_fill_(certain, 0.0)
    constant, linear = -target, None
    if entropy_grad is not None and scores.others_entropy is not None:
        linear = (entropy_grad * -head.inverse_temperature).masked_fill_(certain, 0.0)
        constant.addcmul_(linear, scores.others_entropy)
    lse = scores.others_lse.masked_fill(certain, HUGE)
    return Slopes(target, constant, linear, scores.log_odds, lse, scores.columns)


def rows_with_gradient(slopes: Slopes, head: Head) -> Tensor | None:
    """The tokens worth a row of work, or None for all. The one place where the host waits for the card.

    Tokens from the end fill the gaps, so the fewest rows of kept exponentials move and none lands on one still needed.
    """
    tokens = slopes.target.shape[0]
    if tokens == 0 or (slopes.target.is_cuda and not _worth_a_sync(tokens * head.weight.numel())):
        return None
    live = slopes.target != 0
    if slopes.linear is not None:
        live |= slopes.linear != 0
    live_so_far = live.cumsum(0)
    count = int(live_so_far[-1])
    if count > tokens - ceil_div(tokens, 32):
        return None
    positions = torch.arange(count, device=live.device)
    from_the_end = torch.searchsorted(live_so_far, live_so_far[:count] - positions + count)
    return torch.where(live[:count], positions, from_the_end)


def _worth_a_sync(multiply_adds: int) -> bool:
    return multiply_adds >= WORTH_A_SYNC and not torch.cuda.is_current_stream_capturing()


def backpropagate(
    backend: Backend,
    hidden: Tensor,
    head: Head,
    slopes: Slopes,
    kept: Kept | None,
    rows: Tensor | None,
    on_hidden_grad: Callable[[Tensor], object] | None,
    head_grads: Callable[[], HeadGrads],
) -> None:
    """Spends `kept`, or recomputes the logits without it.

    The callbacks let the caller reduce the hidden gradient while the head's is computed, and allocate the head's
    only once the fp32 hidden gradient is gone.
    """
    vocab = head.weight.shape[0]
    if rows is not None:
        slopes = Slopes(*(None if field is None else field[rows] for field in slopes))  # type: ignore[arg-type]
    if vocab == 0 or slopes.target.shape[0] == 0:
        if on_hidden_grad is not None:
            on_hidden_grad(torch.zeros_like(hidden))
        grads = head_grads()
        if grads.weight is not None and not grads.add_to_weight:
            grads.weight.zero_()
        return

    def finish_hidden_grad(others: Tensor, scale: Tensor | None) -> Tensor:
        out = torch.empty_like(hidden) if rows is None else torch.zeros_like(hidden)
        backend.finish_hidden_grad(others, scale, head.weight, slopes, rows, out)
        return out

    if kept is None:
        grads = head_grads()
        others = _walk_slabs(backend, hidden if rows is None else hidden[rows], head, slopes, grads, on_hidden_grad)
        if on_hidden_grad is not None and others is not None:
            on_hidden_grad(finish_hidden_grad(others, None))
    else:
        scale, scaled_hidden = backend.kept_to_grads(hidden, kept, vocab, slopes, rows)
        logit_grads = kept.exps[: scale.shape[0], :vocab]
        if on_hidden_grad is not None:
            others = torch.empty_like(scaled_hidden, dtype=torch.float32)
            _product(logit_grads, head.weight, others, add=False)
            on_hidden_grad(finish_hidden_grad(others, scale))
            del others
        grads = head_grads()
        _add_others_to_head(logit_grads, scaled_hidden, scale, grads, slice(0, vocab))
    if grads.weight is not None:
        backend.add_target_grads(hidden, slopes, rows, grads.weight)
    if grads.bias is not None:
        backend.add_target_grads(hidden.new_ones(hidden.shape[0], 1), slopes, rows, grads.bias[:, None])


def _walk_slabs(
    backend: Backend, hidden: Tensor, head: Head, slopes: Slopes, grads: HeadGrads, want_hidden: object
) -> Tensor | None:
    """Returns the others' part of the hidden gradient, in fp32."""
    tokens, vocab = hidden.shape[0], head.weight.shape[0]
    width = max(SLAB_BYTES // (tokens * hidden.itemsize) // 2048 * 2048, SLAB_COLUMNS)
    buffer = hidden.new_empty(tokens, min(width, ceil_div(vocab, NARROWEST_TILE) * NARROWEST_TILE))
    others = torch.empty_like(hidden, dtype=torch.float32) if want_hidden else None
    for first in range(0, vocab, width):
        span = slice(first, min(first + width, vocab))
        slab = Head(head.weight[span], None if head.bias is None else head.bias[span], head.inverse_temperature)
        logit_grads = buffer[:, : span.stop - first]
        backend.recompute_grads(hidden, slab, first, slopes, logit_grads)
        if others is not None:
            _product(logit_grads, slab.weight, others, add=first > 0)
        _add_others_to_head(logit_grads, hidden, None, grads, span)
    return others


def _add_others_to_head(
    logit_grads: Tensor, scaled_hidden: Tensor, scale: Tensor | None, grads: HeadGrads, span: slice
) -> None:
    if grads.weight is not None:
        _product(logit_grads.T, scaled_hidden, grads.weight[span], add=grads.add_to_weight)
    if grads.bias is not None:
        # Eight rows keep cuBLAS on its aligned kernels. Two of them hold the scale, to twice the dtype's precision.
        factors = logit_grads.new_zeros(logit_grads.shape[0], 8)
        factors[:, 0] = 1 if scale is None else scale
        if scale is not None:
            factors[:, 1] = scale - factors[:, 0]
        sums = logit_grads.new_empty(logit_grads.shape[1], 8, dtype=torch.float32)
        _product(logit_grads.T, factors, sums, add=False)
        grads.bias[span] += sums.sum(1)


def _product(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """out = a @ b, or out += a @ b. `out` may be wider than its factors."""
    if out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif out.is_cuda and not torch.version.hip and out.dtype == torch.float32:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        product = torch.mm(a, b, out=a.new_empty(out.shape))
        out.add_(product) if add else out.copy_(product)
