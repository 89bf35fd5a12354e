"""Runs the backward pass on any back end: two plain matrix products over the tokens that have a gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rollcall_kernels.state import NARROWEST_TILE, Backend, Head, Kept, TokenGrads, ceil_div

# Lean mode recomputes this much at a time, but no fewer columns: each slab reads and writes the fp32 hidden gradient.
SLAB_BYTES = 192 * 2**20
SLAB_COLUMNS = 4096
# Waiting for the number of tokens with a gradient costs the host its lead over the GPU. Below this many multiply-adds
# a product (about 1.5 ms on an H200), the GPU would then run dry before the next pass is queued.
WORTH_A_SYNC = 2**39
# While the host wakes up and queues the rest, the GPU does this many (0.5 ms) of the hidden gradient, for all tokens.
HEAD_START = 3 * 2**36


class LiveRows(NamedTuple):
    """Lists the tokens that have a gradient."""

    rows: Tensor  # one for each token: first these tokens, then −1
    await_count: Callable[[], int]  # the one place where the host waits for the GPU


class HeadGrads(NamedTuple):
    """Holds the head's gradient buffers, with None for a frozen part. Their padding rows are left alone."""

    weight: Tensor | None
    bias: Tensor | None  # fp32, always added to
    add_to_weight: bool


def rows_with_gradient(backend: Backend, token_grads: TokenGrads, head: Head) -> LiveRows | None:
    """Finds the tokens that have a gradient, or returns None if all tokens are to be processed."""
    tokens = token_grads.target.shape[0]
    if tokens == 0 or (token_grads.target.is_cuda and not _worth_a_sync(tokens * head.weight.numel())):
        return None
    rows, count = backend.live_rows(token_grads)
    return LiveRows(rows, _read_later(count))


def _read_later(number: Tensor) -> Callable[[], int]:
    """Starts copying a number to the host, and returns a function that waits for it. The GPU works on meanwhile."""
    if not number.is_cuda:
        return number.__int__
    copy, copied = number.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> int:
        copied.synchronize()
        return int(copy)

    return read


def _worth_a_sync(multiply_adds: int) -> bool:
    return multiply_adds >= WORTH_A_SYNC and not torch.cuda.is_current_stream_capturing()


def backpropagate(
    backend: Backend,
    hidden: Tensor,
    head: Head,
    token_grads: TokenGrads,
    kept: Kept | None,
    live: LiveRows | None,
    on_hidden_grad: Callable[[Tensor], object] | None,
    head_grads: Callable[[], HeadGrads],
) -> None:
    """Computes the hidden and head gradients. It consumes `kept`, or recomputes the logits without it.

    The callbacks let the caller reduce the hidden gradient while the head's is computed, and allocate the head's
    only once the fp32 hidden gradient is gone.
    """
    vocab, tokens = head.weight.shape[0], hidden.shape[0]
    rows, count = None if live is None else live.rows, tokens
    if kept is not None and vocab and tokens:
        scale, scaled_hidden = backend.kept_to_grads(hidden, kept, vocab, token_grads, rows)
        if on_hidden_grad is not None:
            others = torch.empty_like(hidden, dtype=torch.float32)
            early = 0 if live is None else _early_columns(hidden, vocab)
            if early:
                product(kept.exps[:, :early], head.weight[:early], others, add=False)
    if live is not None:
        count = live.await_count()
        least_skipped = ceil_div(tokens, 32) if kept is None else 1  # lean mode has to copy the rest
        rows = live.rows[:count] if tokens - count >= least_skipped else None
    if vocab == 0 or count == 0:
        if on_hidden_grad is not None:
            on_hidden_grad(torch.zeros_like(hidden))
        grads = head_grads()
        if grads.weight is not None and not grads.add_to_weight:
            grads.weight.zero_()
        return

    def finish_hidden_grad(others: Tensor, scale: Tensor | None) -> Tensor:
        out = torch.empty_like(hidden) if rows is None else torch.zeros_like(hidden)
        backend.finish_hidden_grad(others, scale, head.weight, token_grads, rows, out)
        return out

    if kept is None:
        grads = head_grads()
        inputs = hidden if rows is None else hidden[rows]
        recomputed = _walk_slabs(backend, inputs, head, token_grads.of(rows), grads, on_hidden_grad)
        del inputs
        if on_hidden_grad is not None and recomputed is not None:
            on_hidden_grad(finish_hidden_grad(recomputed, None))
    else:
        if on_hidden_grad is not None:
            others = others[:count]
            product(kept.exps[:count, early:vocab], head.weight[early:], others, add=early > 0)
            on_hidden_grad(finish_hidden_grad(others, scale[:count]))
            del others
        grads = head_grads()
        _add_others_to_head(kept.exps[:count, :vocab], scaled_hidden[:count], scale[:count], grads, slice(0, vocab))
    if grads.weight is not None:
        backend.add_target_grads(hidden, token_grads, grads.weight)
    if grads.bias is not None:
        backend.add_target_grads(hidden.new_ones(hidden.shape[0], 1), token_grads, grads.bias[:, None])


def _early_columns(hidden: Tensor, vocab: int) -> int:
    return min(HEAD_START // hidden.numel(), vocab // 4) // NARROWEST_TILE * NARROWEST_TILE


def _walk_slabs(
    backend: Backend, hidden: Tensor, head: Head, token_grads: TokenGrads, grads: HeadGrads, want_hidden: object
) -> Tensor | None:
    """Recomputes the logits slab by slab, and returns the non-targets' part of the hidden gradient, in fp32."""
    tokens, vocab = hidden.shape[0], head.weight.shape[0]
    width = max(SLAB_BYTES // (tokens * hidden.itemsize) // 2048 * 2048, SLAB_COLUMNS)
    buffer = hidden.new_empty(tokens, min(width, ceil_div(vocab, NARROWEST_TILE) * NARROWEST_TILE))
    others = torch.empty_like(hidden, dtype=torch.float32) if want_hidden else None
    for first in range(0, vocab, width):
        span = slice(first, min(first + width, vocab))
        slab = Head(head.weight[span], None if head.bias is None else head.bias[span], head.inverse_temperature)
        logit_grads = buffer[:, : span.stop - first]
        backend.recompute_grads(hidden, slab, first, token_grads, logit_grads)
        if others is not None:
            product(logit_grads, slab.weight, others, add=first > 0)
        _add_others_to_head(logit_grads, hidden, None, grads, span)
    return others


def _add_others_to_head(
    logit_grads: Tensor, scaled_hidden: Tensor, scale: Tensor | None, grads: HeadGrads, span: slice
) -> None:
    if grads.weight is not None:
        product(logit_grads.T, scaled_hidden, grads.weight[span], add=grads.add_to_weight)
    if grads.bias is not None:
        # Eight rows keep cuBLAS on its aligned kernels. Two of them hold the scale, to twice the dtype's precision.
        factors = logit_grads.new_zeros(logit_grads.shape[0], 8)
        factors[:, 0] = 1 if scale is None else scale
        if scale is not None:
            factors[:, 1] = scale - factors[:, 0]
        sums = logit_grads.new_empty(logit_grads.shape[1], 8, dtype=torch.float32)
        product(logit_grads.T, factors, sums, add=False)
        grads.bias[span] += sums.sum(1)


def product(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """Computes out = a @ b, or out += a @ b. `out` may have a wider dtype than its factors."""
    if out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif out.is_cuda and not torch.version.hip and out.dtype == torch.float32:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        narrow = torch.mm(a, b, out=a.new_empty(out.shape))
        out.add_(narrow) if add else out.copy_(narrow)
