"""Implements the back end in plain PyTorch, which CPUs run. It walks the vocabulary in slabs."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rollcall_kernels.inputs import check_targets
from rollcall_kernels.state import HUGE, IGNORED_TARGET, Head, Kept, Scores, TokenGrads

SLAB = 1024
# exp() of anything lower is a denormal number, which a CPU multiplies a hundred times slower.
LOWEST_EXPONENT = -60.0


class TorchBackend:
    name = "torch"

    def target_logits(self, hidden: Tensor, head: Head, targets: Tensor, start: int | None) -> tuple[Tensor, Tensor]:
        columns = targets - (start or 0)
        here = (columns >= 0) & (columns < len(head.weight))
        if start is None:
            check_targets(targets, here)
        logits = hidden.new_zeros(len(hidden), dtype=torch.float32)
        if len(head.weight):
            picked = columns * here
            logits = (hidden.float() * head.weight[picked]).sum(1)
            if head.bias is not None:
                logits += head.bias[picked]
        logits = torch.where(here, logits * head.inverse_temperature, 0.0).masked_fill_(targets == IGNORED_TARGET, HUGE)
        return logits, torch.where(here, columns, -1).int()

    def reduce_others(
        self, hidden: Tensor, head: Head, target_logits: Tensor, columns: Tensor, entropy: bool, kept: Kept | None
    ) -> tuple[Tensor, Tensor | None]:
        lses, entropies = [], []
        for index, (span, logits) in enumerate(_slabs_of_other_logits(hidden, head, columns)):
            shift = logits.amax(1).clamp_(min=-HUGE)
            exps = _exp(logits.sub_(shift[:, None]))
            total = exps.sum(1)
            lses.append(shift + total.log())
            if entropy:
                total.clamp_(min=1)  # a slab that holds only the target sums to 0; any other to at least 1
                entropies.append(total.log() - logits.mul_(exps).sum(1) / total)
            if kept is not None:
                kept.exps[:, span], kept.shifts[index] = exps, shift
        lse, others_entropy = merge_parts(torch.stack(lses), torch.stack(entropies) if entropy else None)
        return lse.masked_fill_(target_logits >= HUGE, -torch.inf), others_entropy

    def token_grads(self, scores: Scores, head: Head, odds_grad: Tensor, entropy_grad: Tensor | None) -> TokenGrads:
        certain = scores.log_odds == torch.inf
        target = (odds_grad * head.inverse_temperature).masked_fill_(certain, 0.0)
        constant, linear, idle = -target, None, target == 0
        if entropy_grad is not None and scores.others_entropy is not None:
            linear = (entropy_grad * -head.inverse_temperature).masked_fill_(certain, 0.0)
            constant.addcmul_(linear, scores.others_entropy)
            idle &= linear == 0
        lse, columns = scores.others_lse.masked_fill(idle, HUGE), scores.columns.masked_fill(idle, -1)
        return TokenGrads(target, constant, linear, scores.log_odds, lse, columns)

    def live_rows(self, token_grads: TokenGrads) -> tuple[Tensor, Tensor]:
        live = token_grads.others_lse != HUGE
        live_so_far, positions = live.cumsum(0), torch.arange(len(live), device=live.device)
        total = live_so_far[-1]
        from_the_end = torch.searchsorted(live_so_far, live_so_far - positions + total)
        return torch.where(live, positions, from_the_end).masked_fill_(positions >= total, -1), total

    def kept_to_grads(
        self, hidden: Tensor, kept: Kept, vocab: int, token_grads: TokenGrads, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        tokens, token_grads = slice(None) if rows is None else rows, token_grads.of(rows)
        for index, first in enumerate(range(0, vocab, SLAB)):
            span = slice(first, min(first + SLAB, vocab))
            factor = _exp(kept.shifts[index, tokens] - token_grads.others_lse)
            q = kept.exps[tokens, span] * factor[:, None]
            kept.exps[: len(q), span] = _others_grad(q, token_grads)
        return torch.ones_like(token_grads.target), hidden[tokens]

    def recompute_grads(
        self, hidden: Tensor, slab: Head, first_column: int, token_grads: TokenGrads, out: Tensor
    ) -> None:
        for span, logits in _slabs_of_other_logits(hidden, slab, token_grads.columns - first_column):
            out[:, span] = _others_grad(_exp(logits.sub_(token_grads.others_lse[:, None])), token_grads)

    def finish_hidden_grad(
        self,
        others: Tensor,
        scale: Tensor | None,
        weight: Tensor,
        token_grads: TokenGrads,
        rows: Tensor | None,
        out: Tensor,
    ) -> None:
        token_grads = token_grads.of(rows)
        grad = weight[token_grads.columns.clamp(min=0)] * (token_grads.target * (token_grads.columns >= 0))[:, None]
        grad += others if scale is None else others * scale[:, None]
        out[slice(None) if rows is None else rows] = grad.to(out.dtype)

    def add_target_grads(self, inputs: Tensor, token_grads: TokenGrads, out: Tensor) -> None:
        here = token_grads.columns >= 0
        terms = inputs[here] * token_grads.target[here, None]
        columns, groups = token_grads.columns[here].unique(return_inverse=True)
        sums = out[columns].float()
        # Of PyTorch's two ways to add by index, each device has one with a fixed order.
        sums = sums.index_put_((groups,), terms, accumulate=True) if out.is_cuda else sums.index_add_(0, groups, terms)
        out[columns] = sums.to(out.dtype)


def merge_parts(lses: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Merges the log-sum-exps and entropies of parts along dimension 0. A part may be empty (−inf)."""
    lse = lses.logsumexp(0)
    if entropies is None:
        return lse, None
    log_shares = lses.clamp(min=-HUGE).log_softmax(0)
    return lse, (log_shares.exp() * (entropies - log_shares)).sum(0)


def _slabs_of_other_logits(hidden: Tensor, head: Head, columns: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields slabs of logits with −inf at the targets. They are fp32, since a CPU's 16-bit product would round."""
    hidden = hidden.float() * head.inverse_temperature
    for first in range(0, len(head.weight), SLAB):
        weight = head.weight[first : first + SLAB].float()
        span = slice(first, first + len(weight))
        logits = torch.mm(hidden, weight.T, out=hidden.new_empty(len(hidden), len(weight)))  # `out` evades autocast
        if head.bias is not None:
            logits.add_(head.bias[span], alpha=head.inverse_temperature)
        here = ((columns >= span.start) & (columns < span.stop))[:, None]
        local = (columns[:, None].long() - first) * here
        yield span, logits.scatter_(1, local, logits.gather(1, local).masked_fill_(here, -torch.inf))


def _exp(exponents: Tensor) -> Tensor:
    """Returns exp(), flushed to zero at the low end. It clamps its argument in place."""
    exps = exponents.clamp_(LOWEST_EXPONENT - 1, 1.0).exp()
    return torch.threshold_(exps, math.exp(LOWEST_EXPONENT), 0.0)


def _others_grad(q: Tensor, token_grads: TokenGrads) -> Tensor:
    if token_grads.linear is None:
        return q.mul_(token_grads.constant[:, None])
    return torch.xlogy(q, q).mul_(token_grads.linear[:, None]).addcmul_(q, token_grads.constant[:, None])
