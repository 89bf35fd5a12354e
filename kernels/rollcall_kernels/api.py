"""The public functions."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class UnsupportedInput(ValueError):
    """No back end takes these tensors."""


def backend_for(hidden: Tensor, lm_head_weight: Tensor) -> str:
    if hidden.dtype != lm_head_weight.dtype or hidden.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UnsupportedInput(f"hidden is {hidden.dtype} and lm_head_weight is {lm_head_weight.dtype}")
    return "torch"


class _LinearLogp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, options: Any) -> Any:
        temperature, group, start, size, _, _ = options
        rows = weight[: max(size - start, 0)] if size else weight
        logits = (hidden @ rows.T).float()
        if bias is not None:
            logits += bias[: len(rows)]
        logits /= temperature
        mine = (targets >= start) & (targets < start + len(rows))
        columns = (targets - start).clamp(0, len(rows) - 1)[:, None]
        picked, total = logits.gather(1, columns)[:, 0] * mine, logits.logsumexp(1)
        if group is not None:
            totals = [torch.empty_like(total) for _ in range(group.size())]
            dist.all_gather(totals, total, group)
            dist.all_reduce(picked, group=group)
            total = torch.stack(totals).logsumexp(0)
        ctx.save_for_backward(hidden, weight, logits.sub_(total[:, None]).exp_(), targets, mine, columns)
        ctx.options = options
        return (picked - total) * (targets != -100)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, probs, targets, mine, columns = ctx.saved_tensors
        temperature, group, _, _, main_grad, reduce_hidden_grad = ctx.options
        grad = (grad * (targets != -100) / temperature)[:, None]
        logit_grad = (probs * -grad).scatter_add_(1, columns, grad * mine[:, None]).to(hidden.dtype)
        logit_grad = torch.nn.functional.pad(logit_grad, (0, len(weight) - probs.shape[1]))
        hidden_grad, weight_grad = logit_grad @ weight, logit_grad.T @ hidden
        if group is not None and reduce_hidden_grad:
            dist.all_reduce(hidden_grad, group=group)
        if main_grad is not None:
            main_grad += weight_grad
            weight_grad.zero_()
        return hidden_grad, weight_grad, logit_grad.sum(0) if ctx.needs_input_grad[2] else None, None, None


def linear_logp(
    hidden: Tensor,
    lm_head_weight: Tensor,
    target_ids: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    tp_group: Any = None,
    vocab_start_index: int = 0,
    global_vocab_size: int | None = None,
    reduce_hidden_grad: bool = True,
    main_grad: Tensor | None = None,
) -> Tensor:
    backend_for(hidden, lm_head_weight)
    options = (temperature, tp_group, vocab_start_index, global_vocab_size, main_grad, reduce_hidden_grad)
    flat = hidden.reshape(-1, hidden.shape[-1])
    return _LinearLogp.apply(flat, lm_head_weight, bias, target_ids.reshape(-1), options).view(target_ids.shape)


def linear_grpo_loss(
    hidden: Tensor,
    lm_head_weight: Tensor,
    target_ids: Tensor,
    bias: Tensor | None = None,
    *,
    advantages: Tensor,
    token_weights: Tensor,
    old_logp: Tensor | None = None,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    logp = linear_logp(hidden, lm_head_weight, target_ids, bias, **options)
    ratio = (logp - (logp.detach() if old_logp is None else old_logp)).exp()
    objective = torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    return -(objective * token_weights * (target_ids != -100)).sum(), logp.detach()
