"""Launches the Triton kernels. Tile sizes are fixed per GPU, so nothing is autotuned and results are deterministic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollcall_kernels import triton_gemm, triton_rows, triton_token_grads
from rollcall_kernels.inputs import check_targets
from rollcall_kernels.state import Head, Kept, Scores, TokenGrads, ceil_div

# Without kept exponentials, tokens are taken in chunks whose per-tile sums fit this.
SUMS_BYTES = 56 * 2**20
LIVE_BLOCK = 4096


@dataclass(frozen=True)
class TritonBackend:
    tma: bool
    processors: int
    tile: tuple[int, int, int]  # tokens, vocabulary, depth
    warps: int
    stages: int
    precision: str = "ieee"  # of fp32 products
    gluon: bool = False

    @staticmethod
    def for_gpu(arch: str, processors: int, dtype: torch.dtype, fits_tma: bool) -> "TritonBackend":
        nvidia = arch.startswith("sm")
        if dtype == torch.float32:
            return TritonBackend(False, processors, (64, 128, 32), 4, 2, "tf32x3" if nvidia else "ieee")
        # Gluon's interface still changes between releases.
        if fits_tma and arch == "sm90" and triton.__version__.startswith(("3.6.", "3.7.", "3.8.")):
            return TritonBackend(True, processors, (128, 256, 64), 4, 4, gluon=True)
        # Other GPUs with TMA (sm120) lack the shared memory for these tiles.
        if fits_tma and arch in ("sm90", "sm100", "sm103"):
            return TritonBackend(True, processors, (128, 256, 64), 8, 3)
        return TritonBackend(False, processors, (128, 128, 64), 4, 3 if nvidia else 2)

    @property
    def name(self) -> str:
        return "triton-tma" if self.tma else "triton"

    def target_logits(self, hidden: Tensor, head: Head, targets: Tensor, start: int | None) -> tuple[Tensor, Tensor]:
        tokens, width = hidden.shape
        logits = hidden.new_empty(tokens, dtype=torch.float32)
        columns = hidden.new_empty(tokens, dtype=torch.int32)
        triton_rows.target_logits[(tokens,)](
            hidden, head.weight, head.bias, targets, logits, columns, start or 0, head.weight.shape[0],
            head.inverse_temperature, width, _row_block(width), start is None and hidden.is_cuda,
        )  # fmt: skip
        if start is None and not hidden.is_cuda:
            check_targets(targets, columns >= 0)
        return logits, columns

    def reduce_others(
        self, hidden: Tensor, head: Head, target_logits: Tensor, columns: Tensor, entropy: bool, kept: Kept | None
    ) -> tuple[Tensor, Tensor | None]:
        tokens, tiles = hidden.shape[0], ceil_div(head.weight.shape[0], self.tile[1])
        most = max(SUMS_BYTES // (tiles * (12 if entropy else 8)) // 128, 1) * 128
        if kept is None and tokens > most:
            step = ceil_div(tokens, ceil_div(tokens, most) * 128) * 128
            chunks = zip(hidden.split(step), target_logits.split(step), columns.split(step), strict=True)
            parts = [self.reduce_others(part, head, logits, cols, entropy, None) for part, logits, cols in chunks]
            lses, entropies = zip(*parts, strict=True)
            return torch.cat(lses), torch.cat(entropies) if entropy else None
        sums = target_logits.new_empty(tiles, tokens)
        shifts = torch.empty_like(sums) if kept is None else kept.shifts
        moments = torch.empty_like(sums) if entropy else None
        out = None if kept is None else kept.exps
        self._logit_tiles(hidden, head, out, (target_logits, columns, None, None, shifts, sums, moments), 0)
        lse = torch.empty_like(target_logits)
        others_entropy = torch.empty_like(lse) if entropy else None
        triton_rows.merge_tiles[(ceil_div(tokens, 16),)](
            shifts, sums, moments, lse, others_entropy, tokens, tiles, BM=16, BT=128
        )
        return lse, others_entropy

    def token_grads(self, scores: Scores, head: Head, odds_grad: Tensor, entropy_grad: Tensor | None) -> TokenGrads:
        odds, entropy, lse, columns = scores
        entropy_grad = None if entropy is None or entropy_grad is None else entropy_grad.contiguous()
        new, tokens = torch.empty_like, odds.shape[0]
        out = TokenGrads(
            new(odds), new(odds), None if entropy_grad is None else new(odds), odds, new(lse), new(columns)
        )
        triton_token_grads.token_grads[(ceil_div(tokens, 1024),)](
            odds, None if entropy_grad is None else entropy, lse, columns, odds_grad.contiguous(), entropy_grad,
            out.target, out.constant, out.linear, out.others_lse, out.columns, tokens, head.inverse_temperature, 1024,
        )  # fmt: skip
        return out

    def live_rows(self, token_grads: TokenGrads) -> tuple[Tensor, Tensor]:
        rows, movers = torch.empty_like(token_grads.columns), torch.empty_like(token_grads.columns)
        count = rows.new_empty(())
        triton_token_grads.live_rows[(1,)](
            token_grads.others_lse, movers, rows, count, len(rows), LIVE_BLOCK, num_warps=8
        )
        return rows, count

    def kept_to_grads(
        self, hidden: Tensor, kept: Kept, vocab: int, token_grads: TokenGrads, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (tokens, width), tile_width = hidden.shape, self.tile[1]
        scale, scaled_hidden = torch.empty_like(token_grads.target), torch.empty_like(hidden)
        triton_rows.kept_to_grads[(tokens,)](
            kept.exps, kept.shifts, hidden, rows,
            token_grads.log_odds, token_grads.others_lse, token_grads.constant, token_grads.linear,
            scale, scaled_hidden, tokens, ceil_div(vocab, tile_width), kept.exps.stride(0),
            width, _row_block(width), tile_width, 4096 // tile_width, hidden.dtype == torch.float16,
        )  # fmt: skip
        return scale, scaled_hidden

    def recompute_grads(
        self, hidden: Tensor, slab: Head, first_column: int, token_grads: TokenGrads, out: Tensor
    ) -> None:
        per_token = (
            token_grads.others_lse,
            token_grads.columns,
            token_grads.constant,
            token_grads.linear,
            None,
            None,
            None,
        )
        self._logit_tiles(hidden, slab, out, per_token, first_column)

    def finish_hidden_grad(
        self,
        others: Tensor,
        scale: Tensor | None,
        weight: Tensor,
        token_grads: TokenGrads,
        rows: Tensor | None,
        out: Tensor,
    ) -> None:
        count, width = others.shape
        block = _row_block(width)
        triton_rows.finish_hidden_grad[(count, ceil_div(width, block))](
            others, scale, weight, token_grads.target, token_grads.columns, rows, out, width, block
        )

    def add_target_grads(self, inputs: Tensor, token_grads: TokenGrads, out: Tensor) -> None:
        count, width = inputs.shape
        block = min(_row_block(width), 1024)
        sorted_columns, order = token_grads.columns.sort(stable=True)
        triton_rows.add_target_grads[(count, ceil_div(width, block))](
            inputs, token_grads.target, sorted_columns, order, out, count, width, block, BR=4
        )

    def _logit_tiles(
        self, hidden: Tensor, head: Head, out: Tensor | None, per_token: tuple[Tensor | None, ...], first_column: int
    ) -> None:
        (tokens, width), vocab, (bm, bn, bk) = hidden.shape, head.weight.shape[0], self.tile
        tiles = ceil_div(tokens, bm) * ceil_div(vocab, bn)
        grid = (min(tiles, self.processors) if self.tma else tiles,)
        matrices = (hidden, head.weight, out)
        arguments = (head.bias, *per_token, tokens, vocab, first_column, head.inverse_temperature)
        group = 8 if out is None else _group(width)  # measured: with nothing to store, small groups win by 2%
        options = {"D": width, "GROUP": group, "NARROW": hidden.dtype == torch.float16, "num_warps": self.warps}
        if self.gluon:
            from rollcall_kernels import hopper_gemm as hopper

            blocks = (hopper.HIDDEN_BLOCK, hopper.WEIGHT_BLOCK, hopper.OUT_BLOCK)
            hopper.logit_tiles[grid](*_descriptors(hopper.descriptor, matrices, blocks), *arguments, **options)
            return
        operands = _descriptors(_descriptor, matrices, ((bm, bk), (bn, bk), (bm, bn))) if self.tma else matrices
        triton_gemm.logit_tiles[grid](
            *operands, *arguments, pitch=0 if out is None else out.stride(0), BM=bm, BN=bn, BK=bk,
            TMA=self.tma, PRECISION=self.precision, num_stages=self.stages, **options,
        )  # fmt: skip


def _descriptors(make: Callable, matrices: tuple[Tensor | None, ...], blocks: tuple[tuple[int, int], ...]) -> list[Any]:
    def strides(matrix: Tensor) -> list[int]:
        # A matrix of one row counts as contiguous whatever its stride.
        return [matrix.stride(0) if matrix.shape[0] > 1 else ceil_div(matrix.shape[1], 8) * 8, 1]

    return [None if m is None else make(m, strides(m), block) for m, block in zip(matrices, blocks, strict=True)]


def _descriptor(matrix: Tensor, strides: list[int], block: tuple[int, int]) -> TensorDescriptor:
    return TensorDescriptor(matrix, list(matrix.shape), strides, list(block))


def _row_block(width: int) -> int:
    return min(max(1 << (width - 1).bit_length(), 128), 2048)


def _group(width: int) -> int:
    """Returns how many tiles of tokens fill 16 MiB, a third of an H100's L2."""
    return max(min(2**16 // width, 32), 8)
