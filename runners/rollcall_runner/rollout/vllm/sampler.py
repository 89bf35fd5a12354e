# mypy: disable-error-code="no-untyped-def"
"""Runs inside vLLM's worker: draws tokens and gives their log-probs, each in one pass over the logits.

vLLM draws a random number for every logit. Drawing a block of the vocabulary by its mass, and then a token within that
block, has the same distribution and needs a hundredth as many. Nothing here imports vLLM.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def draw(logits: Tensor, requests: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draws from logits that the temperature has divided already. At a temperature of 0 it takes the first largest."""
    tokens, blocks = logits.new_empty(len(logits), dtype=torch.int64), _blocks_of(logits)
    given = requests.contiguous(), temperatures, seeds, positions.contiguous()
    _draw[len(logits),](logits, logits.stride(0), blocks, *given, tokens, logits.shape[1], blocks.shape[2], _BLOCK)
    return tokens


def logprobs_of(logits: Tensor, tokens: Tensor) -> Tensor:
    logprobs, blocks = logits.new_empty(len(logits), 1, dtype=torch.float32), _blocks_of(logits)
    _logprob[len(logits),](logits, logits.stride(0), blocks, tokens, logprobs, blocks.shape[2])
    return logprobs


def _blocks_of(logits: Tensor) -> Tensor:
    """Gives each block's largest logit and its log-sum-exp. Blocks past the vocabulary have −inf for both."""
    count = 1 << (-(-logits.shape[1] // _BLOCK) - 1).bit_length()
    blocks = logits.new_empty(len(logits), 2, count, dtype=torch.float32)
    _weigh[count, len(logits)](logits, logits.stride(0), blocks, logits.shape[1], count, _BLOCK)
    return blocks


@triton.jit
def _block(logits, pitch, row, block, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    columns = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(logits + row * pitch + columns, columns < VOCABULARY, -float("inf")).to(tl.float32)


@triton.jit
def _log_sum_exp(values):
    shift = tl.maximum(tl.max(values), -1e30)
    return shift + tl.log(tl.sum(tl.exp(values - shift)))


@triton.jit
def _gumbel(seed, counters):
    """Has a large value come from a uniform number near 0, where fp32 is fine enough for a rare token's chance."""
    uniform = tl.maximum(tl.rand(seed, counters), 2.0**-32)
    return -tl.log(tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(1 - uniform)))


@triton.jit
def _weigh(logits, pitch, blocks, VOCABULARY: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    values = _block(logits, pitch, row, block, VOCABULARY, BLOCK)
    tl.store(blocks + 2 * row * COUNT + block, tl.max(values))
    tl.store(blocks + (2 * row + 1) * COUNT + block, _log_sum_exp(values))


@triton.jit
def _draw(
    logits, pitch, blocks, requests, temperatures, seeds, positions, tokens,
    VOCABULARY: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)  # negative in a row that only pads the batch
    is_random = tl.load(temperatures + request, request >= 0, 0.0) != 0
    # The request's 64 bits are the generator's key, and each position has counters of its own.
    seed, first = tl.load(seeds + request, request >= 0, 0), tl.load(positions + row).to(tl.int64) * (COUNT + BLOCK)
    merits = tl.load(blocks + (2 * row + is_random.to(tl.int64)) * COUNT + tl.arange(0, COUNT))
    block = tl.argmax(merits + tl.where(is_random, _gumbel(seed, first + tl.arange(0, COUNT)), 0.0), 0)
    noise = tl.where(is_random, _gumbel(seed, first + COUNT + tl.arange(0, BLOCK)), 0.0)
    token = block * BLOCK + tl.argmax(_block(logits, pitch, row, block, VOCABULARY, BLOCK) + noise, 0)
    tl.store(tokens + row, tl.minimum(token, VOCABULARY - 1))  # only NaN could choose the padding


@triton.jit
def _logprob(logits, pitch, blocks, tokens, logprobs, COUNT: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = _log_sum_exp(tl.load(blocks + (2 * row + 1) * COUNT + tl.arange(0, COUNT)))
    tl.store(logprobs + row, tl.load(logits + row * pitch + tl.load(tokens + row)).to(tl.float32) - total)
