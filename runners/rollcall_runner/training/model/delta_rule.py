"""Computes the gated delta rule over packed runs.

Each head has a matrix S. A token decays it, moves what S holds under its key a share `beta` of the way to its value,
and reads S under its query.
"""

from __future__ import annotations

import importlib
import logging

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from rollcall_runner.training.model.attention_passes import Runs, has_flash

_CHUNK = 64
_CAUSE_CHARACTERS = 1000  # from the end, since a compiler's error begins with the whole source
_tried: dict[tuple[torch.Size, torch.Size], bool] = {}
log = logging.getLogger(__name__)


def delta_rule(inputs: list[Tensor], runs: Runs) -> Tensor:
    """Takes queries and keys of unit length, and values: [tokens, heads, size]. Then log-decays and betas."""
    if has_flash(inputs[0]) and _kernels_run(inputs, runs):
        return _in_kernels(inputs, runs)
    # Its intermediates are several times a block's other activations, so they are computed again.
    return checkpoint(_in_chunks, *inputs, runs.lengths, use_reentrant=False, preserve_rng_state=False)


def _in_kernels(inputs: list[Tensor], runs: Runs) -> Tensor:
    kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return kernel(*(each[None] for each in inputs), cu_seqlens=runs.starts)[0][0]


def _kernels_run(inputs: list[Tensor], runs: Runs) -> bool:
    """Tries both passes once for each shape of heads.

    On Hopper with Triton before 3.7.1, the backward pass needs tilelang and an nvcc that fits its headers. No version
    number shows that: fla raises only when the pass is reached, after the forward pass has been paid for.
    """
    heads = inputs[0].shape[1:], inputs[2].shape[1:]
    if heads not in _tried:
        try:
            # The trial must leave nothing in a recomputation that may be under way.
            with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
                copies = [each.detach().clone().requires_grad_() for each in inputs]
                torch.autograd.grad(_in_kernels(copies, runs._replace(starts=runs.starts.clone())).sum(), copies)
            _tried[heads] = True
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the errors of Triton, tilelang and an import share no other base
            cause = str(error).strip()[-_CAUSE_CHARACTERS:]
            log.warning("The gated delta net runs in plain PyTorch, which is slower than fla-core's kernels: %s", cause)
            _tried[heads] = False
    return _tried[heads]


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
