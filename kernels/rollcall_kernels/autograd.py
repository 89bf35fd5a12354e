"""Joins the two passes as one differentiable step: a Function when eager, a pair of operators under torch.compile."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rollcall_kernels import backends
from rollcall_kernels.backward import HeadGrads, backpropagate, rows_with_gradient
from rollcall_kernels.forward import device_of, score
from rollcall_kernels.inputs import Inputs, Options
from rollcall_kernels.state import Kept, Scores


def log_odds(inputs: Inputs, options: Options, entropy: bool, keep: bool) -> tuple[Tensor, Tensor | None]:
    """Returns each target's log-odds, and on request the entropy of the other tokens."""
    if not torch.compiler.is_compiling():
        return _LogOdds.apply(*inputs, options, entropy, keep)
    if options.tp_group is not None or options.main_grad is not None:  # neither fits a functional graph
        return torch.compiler.disable(log_odds)(inputs, options, entropy, keep)
    outputs = _forward_op(*inputs, options.temperature, options.global_vocab_size, entropy, keep)
    return outputs[0], outputs[1] if entropy else None


def added_to_main_grad(weight: Tensor) -> Tensor | None:
    """Returns what autograd gets for a weight whose gradient went into `main_grad`.

    Megatron's DistributedDataParallel, which sets this attribute, must see a gradient; this one takes no memory.
    The attribute stays False, so that its hook still adds a tied embedding's gradient.
    """
    if hasattr(weight, "grad_added_to_main_grad"):
        return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
    return None


def _forward(inputs: Inputs, options: Options, entropy: bool, keep: bool) -> tuple[Scores, Kept | None]:
    hidden, weight, bias, targets = inputs
    head = options.head(weight, bias)
    kept = Kept.allocate(hidden, head.weight.shape[0]) if keep else None
    with device_of(hidden):
        return score(backends.choose(hidden, weight, hidden.dtype), hidden, head, targets, options, entropy, kept), kept


class _Wanted(NamedTuple):
    hidden: bool
    weight: bool
    bias: bool


def _backward(
    tensors: tuple[Tensor, Tensor, Tensor | None],
    options: Options,
    scores: Scores,
    kept: Kept | None,
    upstream: tuple[Tensor, Tensor | None],
    wanted: _Wanted,
) -> list[Tensor | None]:
    hidden, weight, bias = tensors
    head = options.head(weight, bias)
    grads: list[Tensor | None] = [None, None, None]
    reductions = []

    def on_hidden_grad(grad: Tensor) -> None:
        grads[0] = grad
        if options.tp_group is not None and options.reduce_hidden_grad:
            reductions.append(dist.all_reduce(grad, group=options.tp_group, async_op=True))

    def head_grads() -> HeadGrads:
        if wanted.bias:
            grads[2] = weight.new_zeros(weight.shape[0], dtype=torch.float32)
        if not wanted.weight:
            return HeadGrads(None, grads[2], False)
        if options.main_grad is not None:
            grads[1] = added_to_main_grad(weight)
            return HeadGrads(options.main_grad, grads[2], True)
        grads[1] = weight_grad = torch.empty_like(weight)
        weight_grad[head.weight.shape[0] :].zero_()
        return HeadGrads(weight_grad, grads[2], False)

    with device_of(hidden):
        backend = backends.choose(hidden, weight, hidden.dtype)
        token_grads = backend.token_grads(scores, head, *upstream)
        live = rows_with_gradient(backend, token_grads, head)
        backpropagate(
            backend, hidden, head, token_grads, kept, live, on_hidden_grad if wanted.hidden else None, head_grads
        )
    for reduction in reductions:
        reduction.wait()
    if grads[2] is not None and bias is not None:
        grads[2] = grads[2].to(bias.dtype)
    return grads


class _LogOdds(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: Options,
        entropy: bool,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        scores, kept = _forward(Inputs(hidden, weight, bias, targets), options, entropy, keep)
        ctx.save_for_backward(hidden, weight, bias, *scores, *(kept or ()))
        ctx.options, ctx.unspent = options, keep
        ctx.set_materialize_grads(False)
        return scores.log_odds, scores.others_entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, odds_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        scores = Scores(*saved[3:7])
        # The first pass overwrites the exponentials, so a second over a retained graph recomputes them.
        # `.data` hides the overwriting from autograd, which would otherwise refuse that second pass.
        kept = Kept(saved[7].data, saved[8]) if ctx.unspent else None
        ctx.unspent = False
        upstream = (torch.zeros_like(scores.log_odds) if odds_grad is None else odds_grad, entropy_grad)
        grads = _backward(saved[:3], ctx.options, scores, kept, upstream, _Wanted(*ctx.needs_input_grad[:3]))
        return *grads, None, None, None, None


# An operator cannot return None, so below an empty tensor stands for it.


@torch.library.custom_op("rollcall_kernels::log_odds", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _forward_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    vocab: int | None,
    entropy: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = Inputs(hidden.contiguous(), weight.contiguous(), bias, targets.contiguous())
    scores, kept = _forward(inputs, Options(temperature, 0, vocab), entropy, keep)
    others_entropy = scores.log_odds.new_empty(0) if scores.others_entropy is None else scores.others_entropy
    kept = kept or Kept.allocate(hidden, 0)
    unspent = torch.tensor(keep, device="cpu")
    return scores.log_odds, others_entropy, scores.others_lse, scores.columns, kept.exps, kept.shifts, unspent


@_forward_op.register_fake
def _forward_shapes(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    vocab: int | None,
    entropy: bool,
    keep: bool,
) -> tuple[Tensor, ...]:
    tokens = hidden.shape[0]
    floats = [hidden.new_empty(size, dtype=torch.float32) for size in (tokens, tokens if entropy else 0, tokens)]
    kept = Kept.allocate(hidden, Options(temperature, 0, vocab).real_rows(weight) if keep else 0)
    return *floats, hidden.new_empty(tokens, dtype=torch.int32), *kept, torch.empty((), dtype=torch.bool, device="cpu")


@torch.library.custom_op("rollcall_kernels::log_odds_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _backward_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    outputs: list[Tensor],
    odds_grad: Tensor,
    entropy_grad: Tensor | None,
    temperature: float,
    vocab: int | None,
    wanted: list[bool],
) -> list[Tensor]:
    # The exponentials are a private cache and `unspent` guards them, so spending them is no visible mutation.
    *scores, exps, shifts, unspent = outputs
    kept = Kept(exps.data, shifts) if unspent else None
    unspent.data.fill_(False)
    tensors, upstream = (hidden.contiguous(), weight.contiguous(), bias), (odds_grad, entropy_grad)
    grads = _backward(tensors, Options(temperature, 0, vocab), Scores(*scores), kept, upstream, _Wanted(*wanted))
    return [grad for grad in grads if grad is not None]


@_backward_op.register_fake
def _backward_shapes(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    tensors = zip((hidden, weight, bias), rest[-1], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, wanted in tensors if wanted and tensor is not None]


def _save_for_op(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.temperature, ctx.vocab, ctx.entropy = inputs[4:7]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate_op(ctx: Any, odds_grad: Tensor | None, entropy_grad: Tensor | None, *_: Any) -> tuple:
    hidden, weight, bias, *outputs = ctx.saved_tensors
    upstream = (torch.zeros_like(outputs[0]) if odds_grad is None else odds_grad, entropy_grad if ctx.entropy else None)
    wanted = list(ctx.needs_input_grad[:3])
    grads = iter(_backward_op(hidden, weight, bias, outputs, *upstream, ctx.temperature, ctx.vocab, wanted))
    return *(next(grads) if is_wanted else None for is_wanted in wanted), None, None, None, None, None


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
