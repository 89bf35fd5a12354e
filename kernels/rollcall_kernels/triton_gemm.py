# mypy: disable-error-code="no-untyped-def"
"""The two Triton kernels that compute logits, a tile at a time, and use them up in registers.

Exponents here are in base 2, the card's own. `hidden`, `weight` and `out` are TMA descriptors or plain pointers.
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
# Below every exponent that matters: 0 times this is 0, where 0 times −inf is not.
FLOOR = tl.constexpr(-200.0)


@triton.jit
def _locate(tile, tiles_m, tiles_n, GROUP: tl.constexpr):
    """Runs down GROUP tiles of tokens before moving along the vocabulary, so that those tokens stay in L2."""
    first = tile // (GROUP * tiles_n) * GROUP
    size = tl.minimum(tiles_m - first, GROUP)
    within = tile % (GROUP * tiles_n)
    return first + within % size, within // size


@triton.jit
def _logits(
    hidden, weight, bias, m, n, tokens, vocab,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One tile of raw logits, with −inf past the vocabulary."""
    logits = tl.zeros((BM, BN), tl.float32)
    if TMA:
        for k in range(0, D, BK):
            logits = tl.dot(hidden.load([m * BM, k]), weight.load([n * BN, k]).T, logits)
    else:
        depth = tl.arange(0, BK)[None, :]
        left = hidden + tl.minimum(m * BM + tl.arange(0, BM), tokens - 1).to(tl.int64)[:, None] * D + depth
        right = weight + tl.minimum(n * BN + tl.arange(0, BN), vocab - 1).to(tl.int64)[:, None] * D + depth
        for k in range(0, D, BK):
            if D % BK == 0:
                a, b = tl.load(left + k), tl.load(right + k)
            else:
                a, b = tl.load(left + k, depth < D - k, 0.0), tl.load(right + k, depth < D - k, 0.0)
            logits = tl.dot(a, b.T, logits, input_precision=PRECISION)
    lanes = tl.arange(0, BN)
    if bias is not None:
        logits += tl.load(bias + n * BN + lanes, lanes < vocab - n * BN, 0.0).to(tl.float32)[None, :]
    if vocab - n * BN < BN:
        logits = tl.where(lanes[None, :] < vocab - n * BN, logits, -float("inf"))
    return logits


@triton.jit
def _without_targets(values, target_columns, n, BN: tl.constexpr):
    return tl.where(tl.arange(0, BN)[None, :] == (target_columns - n * BN)[:, None], -float("inf"), values)


@triton.jit
def _store_tile(out, values, m, n, tokens, pitch, BM: tl.constexpr, BN: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        out.store([m * BM, n * BN], values.to(out.dtype))
    else:
        rows = m * BM + tl.arange(0, BM)
        offsets = rows.to(tl.int64)[:, None] * pitch + (n * BN + tl.arange(0, BN))[None, :]
        tl.store(out + offsets, values.to(out.dtype.element_ty), (rows < tokens)[:, None])


@triton.jit(do_not_specialize=["tokens", "vocab"])
def sum_exps(
    hidden, weight, bias, out, target_logits, columns, shifts, sums, moments, tokens, vocab, pitch, inverse_temperature,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
    PRECISION: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """For each token and tile: a shift, Σ e and (if `moments`) Σ e · log2 e, where e = exp2(z − shift).

    Writes e to `out`, if given. NARROW is for fp16, whose range has no headroom: every tile uses its largest logit.
    """
    tiles_m, tiles_n = tl.cdiv(tokens, BM), tl.cdiv(vocab, BN)
    scale = inverse_temperature * LOG2_E
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=TMA):
        m, n = _locate(tile, tiles_m, tiles_n, GROUP)
        rows = m * BM + tl.arange(0, BM)
        real = rows < tokens
        target_columns = tl.load(columns + rows, real, -1)
        shift = tl.maximum(tl.load(target_logits + rows, real, 0.0), -HUGE) * LOG2_E
        logits = _logits(hidden, weight, bias, m, n, tokens, vocab, D, BM, BN, BK, TMA, PRECISION)
        if NARROW:
            largest = tl.max(_without_targets(logits, target_columns, n, BN), 1) * scale
            shift = tl.where(largest > shift + FLOOR, largest, shift)
        else:
            # The target cannot exceed its own logit, so masking it can wait, and then overlaps the exponentials.
            largest = tl.max(logits, 1) * scale
            shift = tl.where(largest > shift + HEADROOM, largest, shift)
        exponents = _without_targets(logits * scale - shift[:, None], target_columns, n, BN)
        exps = tl.exp2(exponents)
        slots = n.to(tl.int64) * tokens + rows
        tl.store(shifts + slots, shift, real)
        tl.store(sums + slots, tl.sum(exps, 1), real)
        if moments is not None:
            tl.store(moments + slots, tl.sum(exps * tl.maximum(exponents, FLOOR), 1), real)
        if out is not None:
            _store_tile(out, exps, m, n, tokens, pitch, BM, BN, TMA)


@triton.jit(do_not_specialize=["tokens", "vocab", "first_column"])
def recompute_grads(
    hidden, weight, bias, out, others_lse, columns, constant, linear, tokens, vocab, pitch, first_column,
    inverse_temperature,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """out = q · (constant + linear · log q) for a slab of the vocabulary that starts at `first_column`."""
    tiles_m, tiles_n = tl.cdiv(tokens, BM), tl.cdiv(vocab, BN)
    scale = inverse_temperature * LOG2_E
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=TMA):
        m, n = _locate(tile, tiles_m, tiles_n, GROUP)
        rows = m * BM + tl.arange(0, BM)
        real = rows < tokens
        target_columns = tl.load(columns + rows, real, -1) - first_column
        shift = tl.load(others_lse + rows, real, HUGE) * LOG2_E
        factors = tl.load(constant + rows, real, 0.0)[:, None]
        logits = _logits(hidden, weight, bias, m, n, tokens, vocab, D, BM, BN, BK, TMA, PRECISION)
        log2_q = _without_targets(logits * scale - shift[:, None], target_columns, n, BN)
        if linear is not None:
            factors += (tl.load(linear + rows, real, 0.0) * LN_2)[:, None] * tl.maximum(log2_q, FLOOR)
        _store_tile(out, tl.exp2(log2_q) * factors, m, n, tokens, pitch, BM, BN, TMA)
