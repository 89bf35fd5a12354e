# mypy: disable-error-code="no-untyped-def"
"""Implements the epilogue of both matrix kernels, which works on one tile of logits in registers.

There are two jobs. Given `sums`, a tile gives each token a shift, Σ e and (given `moments`) Σ e · log2 e, where
e = exp2(z − shift); `reference` is the target's logit. Given `constant`, it gives the gradient
q · (constant + linear · log q); `reference` is others_lse. Exponents are in base 2, the GPU's own.
"""

import triton
import triton.language as tl

from rollcall_kernels import state

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
HUGE = tl.constexpr(state.HUGE)
# Exponentials are taken relative to the target's logit, so that one factor a row turns them into the gradient.
# A tile whose largest logit is more than this many bits above it uses that logit instead, and so cannot overflow.
HEADROOM = tl.constexpr(48.0)
# This is below every exponent that matters, and 0 times it is 0, where 0 times −inf is NaN.
FLOOR = tl.constexpr(-200.0)


@triton.jit
def locate(tile, tiles_m, tiles_n, GROUP: tl.constexpr):
    """Maps a tile's number to its place. GROUP tiles of tokens come before the next columns, to stay in L2."""
    first = tile // (GROUP * tiles_n) * GROUP
    size = tl.minimum(tiles_m - first, GROUP)
    within = tile % (GROUP * tiles_n)
    return first + within % size, within // size


@triton.jit
def load_tokens(reference, columns, constant, rows, tokens, first_column):
    """Loads a tile's per-token values. Call it before the product, which then hides the loads' latency."""
    shift = tl.maximum(tl.load(reference + rows, rows < tokens, HUGE), -HUGE) * LOG2_E
    factor = shift if constant is None else tl.load(constant + rows, rows < tokens, 0.0)
    return shift, tl.load(columns + rows, rows < tokens, -1) - first_column, factor


@triton.jit
def finish_tile(
    logits, per_token, bias, linear, shifts, sums, moments, rows, lanes, n, tokens, vocab, inverse_temperature,
    BN: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """Returns a tile's exponentials or gradient, with 0 at the targets and past the vocabulary.

    NARROW is for fp16, whose range has no headroom: there every tile is shifted by its largest logit.
    """
    shift, target_columns, factor = per_token
    scale, real, lanes_left = inverse_temperature * LOG2_E, rows < tokens, vocab - n * BN
    if bias is not None:
        logits += tl.load(bias + n * BN + lanes, lanes < lanes_left, 0.0).to(tl.float32)[None, :]
    if lanes_left < BN:
        logits = tl.where(lanes[None, :] < lanes_left, logits, -float("inf"))
    is_target = lanes[None, :] == (target_columns - n * BN)[:, None]
    if sums is not None:
        if NARROW:
            largest = tl.max(tl.where(is_target, -float("inf"), logits), 1) * scale
            shift = tl.where(largest > shift + FLOOR, largest, shift)
        else:
            # The target cannot exceed its own logit, so masking it can wait, and then overlaps the exponentials.
            largest = tl.max(logits, 1) * scale
            shift = tl.where(largest > shift + HEADROOM, largest, shift)
    exponents = tl.where(is_target, -float("inf"), logits * scale - shift[:, None])
    values = tl.exp2(exponents)
    if sums is not None:
        slots = n.to(tl.int64) * tokens + rows
        tl.store(shifts + slots, shift, real)
        tl.store(sums + slots, tl.sum(values, 1), real)
        if moments is not None:
            tl.store(moments + slots, tl.sum(values * tl.maximum(exponents, FLOOR), 1), real)
    elif linear is not None:
        coefficient = tl.load(linear + rows, real, 0.0) * LN_2
        values *= factor[:, None] + coefficient[:, None] * tl.maximum(exponents, FLOOR)
    else:
        values *= factor[:, None]
    return values
