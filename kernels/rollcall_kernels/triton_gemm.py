# mypy: disable-error-code="no-untyped-def"
"""Implements the matrix kernel for any GPU. `hidden`, `weight` and `out` are TMA descriptors or plain pointers."""

import triton
import triton.language as tl

from rollcall_kernels.triton_tile import finish_tile, load_tokens, locate


@triton.jit(do_not_specialize=["tokens", "vocab", "first_column"])
def logit_tiles(
    hidden, weight, out, bias, reference, columns, constant, linear, shifts, sums, moments,
    tokens, vocab, first_column, inverse_temperature, pitch,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr, NARROW: tl.constexpr,
    TMA: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(tokens, BM), tl.cdiv(vocab, BN)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=TMA):
        m, n = locate(tile, tiles_m, tiles_n, GROUP)
        rows, lanes = m * BM + tl.arange(0, BM), tl.arange(0, BN)
        per_token = load_tokens(reference, columns, constant, rows, tokens, first_column)
        logits = tl.zeros((BM, BN), tl.float32)
        if TMA:
            for k in range(0, D, BK):
                logits = tl.dot(hidden.load([m * BM, k]), weight.load([n * BN, k]).T, logits)
        else:
            depth = tl.arange(0, BK)[None, :]
            left = hidden + tl.minimum(rows, tokens - 1).to(tl.int64)[:, None] * D + depth
            right = weight + tl.minimum(n * BN + lanes, vocab - 1).to(tl.int64)[:, None] * D + depth
            for k in range(0, D, BK):
                if D % BK == 0:
                    a, b = tl.load(left + k), tl.load(right + k)
                else:
                    a, b = tl.load(left + k, depth < D - k, 0.0), tl.load(right + k, depth < D - k, 0.0)
                logits = tl.dot(a, b.T, logits, input_precision=PRECISION)
        values = finish_tile(
            logits, per_token, bias, linear, shifts, sums, moments, rows, lanes, n, tokens, vocab, inverse_temperature,
            BN, NARROW,
        )  # fmt: skip
        if out is not None:
            if TMA:
                out.store([m * BM, n * BN], values.to(out.dtype))
            else:
                offsets = rows.to(tl.int64)[:, None] * pitch + (n * BN + lanes)[None, :]
                tl.store(out + offsets, values.to(out.dtype.element_ty), (rows < tokens)[:, None])
