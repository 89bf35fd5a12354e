"""Computes the gated delta rule over packed runs.

Each head has a matrix S. A token decays it, moves what S holds under its key a share `beta` of the way to its value,
and reads S under its query.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollcall_runner.training.model.attention_passes import Runs, has_flash

_CHUNK = 64
_OLDEST_FLA = "0.5.2"  # on Hopper, earlier ones have no backward pass for more value heads than key heads
log = logging.getLogger(__name__)


def delta_rule(inputs: list[Tensor], runs: Runs) -> Tensor:
    """Takes queries and keys of unit length, and values: [tokens, heads, size]. Then log-decays and betas."""
    if has_flash(inputs[0]) and (kernel := _fla_kernel()):
        return kernel(*(each[None] for each in inputs), cu_seqlens=runs.starts)[0][0]
    # Its intermediates are several times a block's other activations, so they are computed again.
    return checkpoint(_in_chunks, *inputs, runs.lengths, use_reentrant=False, preserve_rng_state=False)


@functools.cache
def _fla_kernel() -> Any:
    if needed := _missing_for_fla():
        log.warning("The gated delta net runs in plain PyTorch. Its kernels are faster, and need %s.", needed)
        return None
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


def _missing_for_fla() -> str | None:
    """Asks beforehand, since fla would raise only in the first backward pass."""
    fla = importlib.import_module("fla") if importlib.util.find_spec("fla") else None
    if not fla or Version(fla.__version__) < Version(_OLDEST_FLA):
        return f"fla-core {_OLDEST_FLA} or later"
    utils = importlib.import_module("fla.utils")
    is_miscompiled = utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1  # one kernel then comes from tilelang
    if is_miscompiled and not (importlib.util.find_spec("tilelang") and utils.has_usable_nvcc()):
        return "tilelang and nvcc on this GPU"
    return None


def _in_chunks(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, lengths: list[int]
) -> Tensor:
    """Solves all chunks at once for an unknown S at their start, so that only S is passed on in a loop."""
    counts = [-(-length // _CHUNK) for length in lengths]
    is_token = torch.cat([torch.arange(_CHUNK * count) < length for count, length in zip(counts, lengths, strict=True)])
    rows, heads = is_token.nonzero()[:, 0].to(value.device), value.shape[1]

    def chunked(states: Tensor) -> Tensor:
        """Gives [chunks, value heads, tokens, size]. Padding neither decays S nor writes to it."""
        padded = states.new_zeros(len(is_token), *states.shape[1:]).index_copy(0, rows, states)
        by_head = padded.unflatten(0, (-1, _CHUNK)).transpose(1, 2)
        return by_head.repeat_interleave(heads // states.shape[1], dim=1).float()

    q, k, v, decays, shares = map(chunked, (query, key, value, log_decay[..., None], beta[..., None]))
    since_start = decays.cumsum(2)
    is_later = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=v.device).triu(1)
    between = (since_start - since_start.mT).masked_fill(is_later, -torch.inf).exp()
    # A token writes its share of its value, less what S and the chunk's earlier writes hold under its key.
    identity = torch.eye(_CHUNK, device=v.device).expand_as(between)
    solved = torch.linalg.solve_triangular(k @ k.mT * between * shares, identity, upper=False, unitriangular=True)
    solved = solved * shares.mT
    own, held = solved @ v, solved * since_start.exp().mT @ k
    to_end, whole = (k * (since_start[:, :, -1:] - since_start).exp()).mT, since_start[:, :, -1:].exp()

    empty, states, writes = v.new_zeros(heads, k.shape[3], v.shape[3]), [], []
    state, is_first = empty, [number == 0 for count in counts for number in range(count)]
    for first, *chunk in zip(is_first, own.unbind(), held.unbind(), to_end.unbind(), whole.unbind(), strict=True):
        states.append(empty if first else state)
        writes.append(torch.baddbmm(chunk[0], chunk[1], states[-1], alpha=-1))
        state = torch.baddbmm(states[-1] * chunk[3], chunk[2], writes[-1])
    output = q * since_start.exp() @ torch.stack(states) + q @ k.mT * between @ torch.stack(writes)
    return (output * q.shape[3] ** -0.5).to(value.dtype).transpose(1, 2).flatten(0, 1).index_select(0, rows)
