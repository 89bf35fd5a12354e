"""Implements `linear_grpo_loss` as three matrix products in bounded memory.

The loss is a sum over tokens, so a chunk's gradient is known as soon as its log-probs are, up to the one factor that
arrives in the backward pass. Each chunk's exponentials are spent before the next chunk's are made.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import logsigmoid

from rollcall_kernels import backends
from rollcall_kernels.autograd import added_to_main_grad, log_odds
from rollcall_kernels.backward import HeadGrads, backpropagate
from rollcall_kernels.forward import device_of, score
from rollcall_kernels.inputs import Inputs, Options, check_budget, check_tensor, prepare, unless_alone
from rollcall_kernels.state import IGNORED_TARGET, Kept, ceil_div

DEFAULT_BUDGET = 3 * 2**29
# Chunks are multiples of this. Each reads and writes the head's fp32 gradient, which a smaller one could not hide.
CHUNK_STEP = 2048
LARGEST_LOG_RATIO = 20.0  # so that no ratio overflows


class _Objective(NamedTuple):
    """Holds the clipped objective, flat over tokens. `weights` is zero wherever a token does not count."""

    advantages: Tensor
    weights: Tensor
    old_logp: Tensor | None
    clip_low: float
    clip_high: float
    dual_clip: float | None

    def of(self, rows: Tensor) -> "_Objective":
        old_logp = None if self.old_logp is None else self.old_logp[rows]
        return self._replace(advantages=self.advantages[rows], weights=self.weights[rows], old_logp=old_logp)

    def losses_and_grads(self, logp: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's loss, and its derivative by the token's log-prob."""
        if self.old_logp is None:
            losses = torch.where(self.weights == 0, 0.0, -self.weights * self.advantages)
            return losses, losses
        log_ratio = logp - self.old_logp
        ratio = log_ratio.clamp(max=LARGEST_LOG_RATIO).exp()
        plain = ratio * self.advantages
        gain = torch.minimum(plain, ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * self.advantages)
        if self.dual_clip is not None:
            gain = torch.where(self.advantages < 0, torch.maximum(gain, self.dual_clip * self.advantages), gain)
        losses = torch.where(self.weights == 0, 0.0, -self.weights * gain)
        return losses, losses.masked_fill((gain != plain) | (log_ratio > LARGEST_LOG_RATIO), 0.0)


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
    dual_clip: float | None = None,
    temperature: float = 1.0,
    tp_group: ProcessGroup | None = None,
    vocab_start_index: int = 0,
    global_vocab_size: int | None = None,
    memory_budget: int | None = None,
    main_grad: Tensor | None = None,
    reduce_hidden_grad: bool = True,
    loss_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns Σ −weight · min(r · A, clip(r, 1 − clip_low, 1 + clip_high) · A), and the detached log-probs.

    Args:
        advantages: A, shaped like `target_ids`. A constant, as are the next two.
        token_weights: each token's share of the loss, such as its mask over the batch's token count.
        old_logp: r is exp(logp − old_logp), at most e²⁰. None means on-policy: r is 1, with the gradient of logp.
        dual_clip: above 1. Where A is negative, a token's loss is at most −weight · dual_clip · A.
        memory_budget: bytes above the inputs and gradients; 1.5 GiB by default. A chunk has at least 2,048 tokens.
        loss_scale: the gradient that the loss will get in its one backward pass, which then checks it. Chunks can so
            add to an fp32 `main_grad` at once, in the forward pass, which is faster.

    The other arguments are `linear_logp`'s. `tp_group` needs `global_vocab_size` here.
    """
    tp_group = unless_alone(tp_group)
    options = Options(temperature, vocab_start_index, global_vocab_size, tp_group, reduce_hidden_grad, main_grad)
    inputs = prepare(hidden, lm_head_weight, target_ids, bias, options)
    objective = _objective(target_ids, advantages, token_weights, old_logp, clip_low, clip_high, dual_clip)
    if not (loss_scale is None or 0 < loss_scale < math.inf):
        raise ValueError(f"loss_scale must be above 0; it is {loss_scale}.")
    # A narrower sum would be rounded after each chunk.
    adds_at_once = loss_scale is not None and main_grad is not None and main_grad.dtype == torch.float32
    chunk = _chunk_tokens(inputs, options, memory_budget, adds_at_once)
    if inputs.need_grad() and inputs.hidden.shape[0] > chunk:
        run = torch.compiler.disable(_chunked_loss) if torch.compiler.is_compiling() else _chunked_loss
        loss, fixed = run(inputs, options, objective, chunk, loss_scale if adds_at_once else None)
    else:
        logp = logsigmoid(log_odds(inputs, options, False, inputs.need_grad())[0])
        fixed = logp.detach()
        losses, logp_grads = objective.losses_and_grads(fixed)
        loss = torch.addcmul(losses, logp_grads, logp - fixed).sum()
    if loss_scale is not None and loss.requires_grad:
        loss.register_hook(functools.partial(_require_scale, loss_scale))
    return loss, fixed.view(target_ids.shape)


def _require_scale(expected: float, gradient: Tensor) -> None:
    is_near = (gradient - expected).abs() <= 1e-5 * expected
    torch._assert_async(is_near, "linear_grpo_loss got another gradient than its loss_scale.")


def _objective(
    targets: Tensor,
    advantages: Tensor,
    weights: Tensor,
    old_logp: Tensor | None,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> _Objective:
    if not (clip_low >= 0 and clip_high >= 0):
        raise ValueError(f"clip_low and clip_high must be ≥ 0; they are {clip_low} and {clip_high}.")
    if not (dual_clip is None or dual_clip > 1):
        raise ValueError(f"dual_clip must be above 1; it is {dual_clip}.")

    def flat(name: str, tensor: Tensor) -> Tensor:
        check_tensor(name, tensor, targets.shape, targets.device)
        return tensor.detach().reshape(-1).float()

    advantages, weights = flat("advantages", advantages), flat("token_weights", weights)
    weights = weights.masked_fill((targets.reshape(-1) == IGNORED_TARGET) | (advantages == 0), 0.0)
    old_logp = None if old_logp is None else flat("old_logp", old_logp)
    return _Objective(advantages, weights, old_logp, clip_low, clip_high, dual_clip)


def _chunk_tokens(inputs: Inputs, options: Options, memory_budget: int | None, adds_at_once: bool) -> int:
    check_budget(memory_budget)
    budget = DEFAULT_BUDGET if memory_budget is None else memory_budget
    (rows, width), itemsize = inputs.weight.shape, inputs.weight.element_size()
    if options.tp_group is not None:
        # Ranks exchange numbers for every chunk, so all must cut alike, however uneven their shards.
        if options.global_vocab_size is None:
            raise ValueError("linear_grpo_loss needs global_vocab_size with tp_group.")
        rows = ceil_div(options.global_vocab_size, options.tp_group.size())
    per_token = rows * itemsize * 33 // 32 + width * 12
    at_once = int(budget // per_token)
    if inputs.hidden.shape[0] <= at_once:
        return at_once
    wider_sum = rows * width * (4 - itemsize) if inputs.weight.requires_grad and not adds_at_once else 0
    return max(int((budget - wider_sum) // per_token) // CHUNK_STEP, 1) * CHUNK_STEP


def _chunked_loss(
    inputs: Inputs, options: Options, objective: _Objective, chunk: int, known_scale: float | None
) -> tuple[Tensor, Tensor]:
    with device_of(inputs.hidden):
        return _ChunkedLoss.apply(*inputs, options, objective, chunk, known_scale)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: Options,
        objective: _Objective,
        chunk: int,
        known_scale: float | None,
    ) -> tuple[Tensor, Tensor]:
        backend, head = backends.choose(hidden, weight, hidden.dtype), options.head(weight, bias)
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        hidden_grad = torch.zeros_like(hidden) if wants_hidden else None
        weight_grad = options.main_grad if wants_weight and known_scale else None
        if wants_weight and not known_scale:
            weight_grad = torch.empty_like(weight, dtype=torch.float32)
        bias_grad = weight.new_zeros(weight.shape[0], dtype=torch.float32) if wants_bias else None
        logp = torch.empty_like(objective.weights)
        # fp16 relies on a loss scale, which comes too late for us: work in units of the largest gradient instead.
        unit = logp.new_full([1], 1 / (known_scale or 1))
        if hidden.dtype == torch.float16 and not known_scale:
            unit *= (objective.weights * objective.advantages).abs().max().clamp(min=1e-30).log2().ceil().exp2()

        def run(rows: Tensor, head_grads: HeadGrads | None) -> None:
            part = hidden[rows]
            kept = None if head_grads is None else Kept.allocate(part, head.weight.shape[0])
            scores = score(backend, part, head, targets[rows], options, False, kept)
            logp[rows] = part_logp = logsigmoid(scores.log_odds)
            if head_grads is not None:
                odds_grad = objective.of(rows).losses_and_grads(part_logp)[1] * torch.sigmoid(-scores.log_odds)
                token_grads = backend.token_grads(scores, head, odds_grad / unit, None)
                store = None if hidden_grad is None else lambda grad: hidden_grad.index_copy_(0, rows, grad)
                backpropagate(backend, part, head, token_grads, kept, None, store, lambda: head_grads)

        # Tokens that do not count need only their log-probs: one product, not three.
        idle = objective.weights == 0
        order, count = idle.byte().argsort(stable=True), int((~idle).sum())
        for first in range(0, count, chunk):
            adds = first > 0 or bool(known_scale)
            run(order[first : min(first + chunk, count)], HeadGrads(weight_grad, bias_grad, add_to_weight=adds))
        for first in range(count, len(order), chunk):
            run(order[first : first + chunk], None)
        if weight_grad is not None and not known_scale:
            weight_grad[head.weight.shape[0] if count else 0 :].zero_()

        ctx.unscaled, ctx.unit = (hidden_grad, weight_grad, bias_grad), unit
        ctx.weight, ctx.options = weight, options
        ctx.mark_non_differentiable(logp)
        return objective.losses_and_grads(logp)[0].sum(), logp

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.unscaled is None:
            raise RuntimeError(
                "linear_grpo_loss hands over its gradients in the first backward pass; "
                "for a second one, build the loss from linear_logp."
            )
        (hidden_grad, weight_grad, bias_grad), ctx.unscaled = ctx.unscaled, None
        weight, options = ctx.weight, ctx.options
        scale = scale * ctx.unit  # has a dimension, so the products below are taken in its fp32
        if hidden_grad is not None:
            hidden_grad.mul_(scale)
            if options.tp_group is not None and options.reduce_hidden_grad:
                dist.all_reduce(hidden_grad, group=options.tp_group)
        if weight_grad is not None and options.main_grad is not None:
            if weight_grad is not options.main_grad:
                options.main_grad.addcmul_(weight_grad, scale)
            weight_grad = added_to_main_grad(weight)
        elif weight_grad is not None:
            out = weight_grad if weight.dtype == torch.float32 else torch.empty_like(weight)
            weight_grad = torch.mul(weight_grad, scale, out=out)
        return hidden_grad, weight_grad, None if bias_grad is None else bias_grad * scale, *[None] * 5
