"""Runs the forward pass on any back end. Ranks exchange only per-token numbers, and the host never waits."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from rollcall_kernels.inputs import Options, check_targets
from rollcall_kernels.state import HUGE, Backend, Head, Kept, Scores
from rollcall_kernels.torch_backend import merge_parts


def device_of(tensor: Tensor) -> AbstractContextManager:
    """Makes the tensor's GPU current, since Triton launches there whichever GPU its arguments are on."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def score(
    backend: Backend, hidden: Tensor, head: Head, targets: Tensor, options: Options, entropy: bool, kept: Kept | None
) -> Scores:
    if hidden.shape[0] == 0:
        nothing = hidden.new_empty(0, dtype=torch.float32)
        return Scores(nothing, nothing.clone() if entropy else None, nothing.clone(), nothing.int())
    if options.tp_group is not None:
        return _score_shard(backend, hidden, head, targets, options, entropy, kept)
    target_logits, columns = backend.target_logits(hidden, head, targets, None)
    lse, others_entropy = backend.reduce_others(hidden, head, target_logits, columns, entropy, kept)
    return Scores(target_logits - lse, others_entropy, lse, columns)


def _score_shard(
    backend: Backend, hidden: Tensor, head: Head, targets: Tensor, options: Options, entropy: bool, kept: Kept | None
) -> Scores:
    group, size, rows = options.tp_group, options.global_vocab_size, head.weight.shape[0]
    assert group is not None
    target_logits, columns = backend.target_logits(hidden, head, targets, options.vocab_start_index)
    start = options.vocab_start_index if size is None else min(options.vocab_start_index, size)
    # Each shard's bounds ride along, as float32 bits, so that checking them needs no exchange of its own.
    bounds = torch.cat([columns.new_full((1,), start), columns.new_full((1,), start + rows)])
    gathered = _all_gather(torch.cat([target_logits, bounds.view(torch.float32)]), group)
    target_logits = gathered[:, :-2].sum(0).clamp_(max=HUGE)
    if rows:
        lse, others_entropy = backend.reduce_others(hidden, head, target_logits, columns, entropy, kept)
    else:
        lse = torch.full_like(target_logits, -torch.inf)
        others_entropy = torch.zeros_like(lse) if entropy else None
    parts = _all_gather(lse[None] if others_entropy is None else torch.stack([lse, others_entropy]), group)
    lse, others_entropy = merge_parts(parts[:, 0], parts[:, 1] if entropy else None)
    vocab = _check_shards(gathered[:, -2:].view(torch.int32), size)
    check_targets(targets, (targets >= 0) & (targets < vocab))
    return Scores(target_logits - lse, others_entropy, lse, columns)


def _all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    gathered = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather_into_tensor(gathered.view(-1), tensor.view(-1), group)
    return gathered


def _check_shards(bounds: Tensor, size: int | None) -> Tensor:
    """Checks the shards' bounds and returns the vocabulary's size. All ranks see the same, so all fail together."""
    starts, stops = bounds.sort(0).values.unbind(1)
    tiled = (starts[0] == 0) & (starts[1:] == stops[:-1]).all()
    if size is not None:
        tiled &= stops[-1] == size
    message = "The ranks' shards must cover the vocabulary exactly once; check vocab_start_index and global_vocab_size."
    if bounds.is_cuda:
        torch._assert_async(tiled, message)
    elif not tiled:
        raise ValueError(f"{message} The shards are {bounds.tolist()} and global_vocab_size is {size}.")
    return stops[-1]
