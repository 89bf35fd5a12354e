# mypy: disable-error-code="no-untyped-def"
"""Implements the matrix kernel for Hopper, in Gluon, Triton's lower-level dialect.

One warp feeds a ring of shared-memory stages through TMA. Two warp groups each multiply half a tile's tokens and never
wait for each other, so that while one takes exponentials the other keeps the tensor cores busy.
"""

import functools

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rollcall_kernels.triton_tile import finish_tile, load_tokens, locate

ROWS = gl.constexpr(64)  # of one warp group
BN = gl.constexpr(256)
BK = gl.constexpr(64)
STAGES = gl.constexpr(4)
# Four stages leave shared memory for half a tile of output.
HIDDEN_BLOCK, WEIGHT_BLOCK, OUT_BLOCK = (ROWS.value, BK.value), (BN.value, BK.value), (ROWS.value, BN.value // 2)
_barrier = gl.thread_barrier if triton.__version__.startswith("3.6.") else gl.barrier


def descriptor(matrix: torch.Tensor, strides: list[int], block: tuple[int, int]) -> TensorDescriptor:
    return TensorDescriptor(matrix, list(matrix.shape), strides, list(block), _layout(block))


@functools.cache
def _layout(block: tuple[int, int]) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), gl.bfloat16)  # fp16's is the same


@gluon.jit
def _load(hidden, weight, ring, tokens, vocab, D: gl.constexpr, GROUP: gl.constexpr):
    left, right, full, empty = ring
    tiles_m, tiles_n = gl.cdiv(tokens, 2 * ROWS), gl.cdiv(vocab, BN)
    step = 0
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        m, n = locate(tile, tiles_m, tiles_n, GROUP)
        for k in range(0, D, BK):
            stage = step % STAGES
            mbarrier.wait(empty.index(stage), (step // STAGES & 1) ^ 1)  # the first lap passes at once
            arrived = full.index(stage)
            mbarrier.expect(arrived, 2 * hidden.block_type.nbytes + weight.block_type.nbytes)
            tma.async_copy_global_to_shared(hidden, [2 * m * ROWS, k], arrived, left.index(2 * stage))
            tma.async_copy_global_to_shared(hidden, [(2 * m + 1) * ROWS, k], arrived, left.index(2 * stage + 1))
            tma.async_copy_global_to_shared(weight, [n * BN, k], arrived, right.index(stage))
            step += 1


@gluon.jit
def _store(out, staging, values, row, column):
    tma.store_wait(0)
    _barrier()
    staging.store(values)
    hopper.fence_async_shared()
    _barrier()
    tma.async_copy_shared_to_global(out, [row, column], staging)


@gluon.jit
def _multiply(
    out, bias, reference, columns, constant, linear, shifts, sums, moments, ring, staging,
    tokens, vocab, first_column, inverse_temperature,
    D: gl.constexpr, GROUP: gl.constexpr, NARROW: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    layout: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, BN, 16])
    left, right, full, empty = ring
    tiles_m, tiles_n = gl.cdiv(tokens, 2 * ROWS), gl.cdiv(vocab, BN)
    step = 0
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        m, n = locate(tile, tiles_m, tiles_n, GROUP)
        first_row = (2 * m + HALF) * ROWS
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        lanes = gl.arange(0, BN, gl.SliceLayout(0, layout))
        per_token = load_tokens(reference, columns, constant, rows, tokens, first_column)
        product = hopper.warpgroup_mma_init(gl.zeros([ROWS, BN], gl.float32, layout))
        for k in range(0, D, BK):
            stage = step % STAGES
            mbarrier.wait(full.index(stage), step // STAGES & 1)
            a, b = left.index(2 * stage + HALF), right.index(stage).permute((1, 0))
            product = hopper.warpgroup_mma(a, b, product, use_acc=k > 0, is_async=True)
            # One product stays in flight; the one before it is done, which frees its stage.
            product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(product,)))
            mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=k > 0)
            step += 1
        logits = hopper.warpgroup_mma_wait(0, deps=(product,))
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES))
        values = finish_tile(
            logits, per_token, bias, linear, shifts, sums, moments, rows, lanes, n, tokens, vocab, inverse_temperature,
            BN, NARROW,
        )  # fmt: skip
        if out is not None:
            low, high = gl.split(gl.permute(gl.reshape(values.to(out.dtype), [ROWS, 2, BN // 2]), (0, 2, 1)))
            _store(out, staging.index(HALF), low, first_row, n * BN)
            _store(out, staging.index(HALF), high, first_row, n * BN + BN // 2)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens", "vocab", "first_column"])
def logit_tiles(
    hidden, weight, out, bias, reference, columns, constant, linear, shifts, sums, moments,
    tokens, vocab, first_column, inverse_temperature, D: gl.constexpr, GROUP: gl.constexpr, NARROW: gl.constexpr,
):  # fmt: skip
    left = gl.allocate_shared_memory(hidden.dtype, [2 * STAGES, ROWS, BK], hidden.layout)
    right = gl.allocate_shared_memory(hidden.dtype, [STAGES, BN, BK], weight.layout)
    staging = gl.allocate_shared_memory(hidden.dtype, [2, ROWS, BN // 2], hidden.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    hopper.fence_async_shared()
    ring = (left, right, full, empty)
    gl.warp_specialize(
        [
            (_multiply, (out, bias, reference, columns, constant, linear, shifts, sums, moments, ring, staging,
                         tokens, vocab, first_column, inverse_temperature, D, GROUP, NARROW, 0)),
            (_multiply, (out, bias, reference, columns, constant, linear, shifts, sums, moments, ring, staging,
                         tokens, vocab, first_column, inverse_temperature, D, GROUP, NARROW, 1)),
            (_load, (hidden, weight, ring, tokens, vocab, D, GROUP)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )  # fmt: skip
