# mypy: disable-error-code="no-untyped-def"
"""Implements the Triton kernels that begin the backward pass, where PyTorch would idle the GPU over 20 launches."""

import triton
import triton.language as tl

from rollcall_kernels.triton_tile import HUGE


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["odds_grad", "entropy_grad"])
def token_grads(
    log_odds, entropy, lse, columns, odds_grad, entropy_grad, targets, constants, linears, live_lse, live_columns,
    tokens, inverse_temperature, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = token < tokens
    uncertain = real & (tl.load(log_odds + token, real) != float("inf"))
    target = tl.load(odds_grad + token, uncertain, 0.0) * inverse_temperature
    constant, live = -target, target != 0
    if linears is not None:
        linear = tl.load(entropy_grad + token, uncertain, 0.0) * -inverse_temperature
        constant += linear * tl.load(entropy + token, uncertain, 0.0)
        live |= linear != 0
        tl.store(linears + token, linear, real)
    tl.store(targets + token, target, real)
    tl.store(constants + token, constant, real)
    tl.store(live_lse + token, tl.load(lse + token, live, HUGE), real)
    tl.store(live_columns + token, tl.load(columns + token, live, -1), real)


@triton.jit
def _is_live(lse, token, tokens):
    return tl.load(lse + token, token < tokens, HUGE) != HUGE


@triton.jit(do_not_specialize=["tokens"])
def live_rows(lse, movers, rows, count, tokens, BLOCK: tl.constexpr):
    """Compacts the live tokens in one program: each one beyond their count moves into a gap before it."""
    lanes, total, listed, filled = tl.arange(0, BLOCK), 0, 0, 0
    for first in range(0, tokens, BLOCK):
        total += tl.sum(_is_live(lse, first + lanes, tokens).to(tl.int32))
    tl.store(count, total)
    for first in range(total, tokens, BLOCK):
        moves = _is_live(lse, first + lanes, tokens).to(tl.int32)
        tl.store(movers + listed + tl.cumsum(moves) - 1, first + lanes, moves == 1)
        listed += tl.sum(moves)
    tl.debug_barrier()
    for first in range(0, tokens, BLOCK):
        row = first + lanes
        gaps = ((row < total) & ~_is_live(lse, row, tokens)).to(tl.int32)
        mover = tl.load(movers + filled + tl.cumsum(gaps) - 1, gaps == 1, -1)
        tl.store(rows + row, tl.where((row < total) & (gaps == 0), row, mover), row < tokens)
        filled += tl.sum(gaps)
