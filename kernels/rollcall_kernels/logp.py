"""Implements `linear_logp`, the fused log-probabilities of a linear head."""

from typing import Literal, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import logsigmoid

from rollcall_kernels import backends
from rollcall_kernels.autograd import log_odds
from rollcall_kernels.inputs import Inputs, Options, check_budget, prepare, unless_alone

Mode = Literal["auto", "fast", "lean"]
CPU_BUDGET = 2**30
# Up to these sizes, a slow host takes longer to launch the fused kernels than an H200 to run them.
FEW_TOKENS, FEW_LOGITS = 512, 2**27
FEW_MULTIPLY_ADDS = {False: 2**36, True: 2**38}  # without and with a backward pass


@overload
def linear_logp(
    hidden: Tensor,
    lm_head_weight: Tensor,
    target_ids: Tensor,
    bias: Tensor | None = None,
    *,
    return_entropy: Literal[True],
    **options: object,
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_logp(
    hidden: Tensor,
    lm_head_weight: Tensor,
    target_ids: Tensor,
    bias: Tensor | None = None,
    *,
    return_entropy: Literal[False] = False,
    **options: object,
) -> Tensor: ...
def linear_logp(  # type: ignore[misc]
    hidden: Tensor,
    lm_head_weight: Tensor,
    target_ids: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    tp_group: ProcessGroup | None = None,
    vocab_start_index: int = 0,
    global_vocab_size: int | None = None,
    return_entropy: bool = False,
    mode: Mode = "auto",
    memory_budget: int | None = None,
    main_grad: Tensor | None = None,
    reduce_hidden_grad: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns each target's log-prob under softmax((hidden @ lm_head_weight.T + bias) / temperature), in fp32.

    Args:
        hidden: [..., D], in bf16, fp16 or fp32.
        lm_head_weight: [V, D], in the same dtype; under tensor parallelism, this rank's rows.
        target_ids: [...]. A target of -100 gives 0 and no gradient.
        bias: [V].
        tp_group: the ranks that share the vocabulary. All pass the same `hidden` and `target_ids`.
        vocab_start_index: the token id of this rank's first row.
        global_vocab_size: rows for ids from here on are padding, and get no probability and a zero gradient.
        return_entropy: also return the entropy of each token's distribution, which is differentiable too.
        mode: "fast" keeps one copy of the logits for the backward pass; "lean" recomputes them; "auto" is fast
            while that copy fits `memory_budget`.
        memory_budget: in bytes. By default a quarter of the GPU's memory, or 1 GiB on a CPU.
        main_grad: [V, D]. The backward pass adds the weight's gradient here, and not to `lm_head_weight.grad`.
        reduce_hidden_grad: False leaves each rank its own part of the hidden gradient, for a reduce-scatter.

    Raises:
        UnsupportedInput: no back end takes these dtypes or this device.
        ValueError: a wrong shape or setting. On a GPU, a target outside the vocabulary is a device assertion.
    """
    tp_group = unless_alone(tp_group)
    options = Options(temperature, vocab_start_index, global_vocab_size, tp_group, reduce_hidden_grad, main_grad)
    inputs = prepare(hidden, lm_head_weight, target_ids, bias, options)
    keep = _keeps(inputs, mode, memory_budget)
    if mode != "lean" and memory_budget is None and not return_entropy and _are_few(inputs, options, keep):
        from rollcall_kernels import few_tokens

        logp = few_tokens.logp_of_few(inputs.hidden, inputs.weight, inputs.targets, temperature, keep)
        return logp if target_ids.ndim == 1 else logp.view(target_ids.shape)
    odds, others_entropy = log_odds(inputs, options, return_entropy, keep)
    logp = logsigmoid(odds).view(target_ids.shape)
    return logp if others_entropy is None else (logp, _entropy(odds, others_entropy).view(target_ids.shape))


def _are_few(inputs: Inputs, options: Options, keep: bool) -> bool:
    if torch.compiler.is_compiling() or inputs.bias is not None or options.main_grad is not None:
        return False
    (tokens, width), vocab = inputs.hidden.shape, inputs.weight.shape[0]
    is_whole = options.tp_group is None and options.global_vocab_size in (None, vocab)
    is_small = tokens * vocab <= FEW_LOGITS and tokens * vocab * width <= FEW_MULTIPLY_ADDS[keep]
    return 0 < tokens <= FEW_TOKENS and is_small and is_whole and _has_wide_products(inputs.hidden)


def _has_wide_products(hidden: Tensor) -> bool:
    """Says whether cuBLAS gives fp32 from these factors, on a GPU that has Triton."""
    is_cublas = hidden.is_cuda and hidden.dtype == torch.bfloat16 and not torch.version.hip
    return is_cublas and backends.has_triton(hidden.device)


def _keeps(inputs: Inputs, mode: Mode, memory_budget: int | None) -> bool:
    if mode not in ("auto", "fast", "lean"):
        raise ValueError(f'mode must be "auto", "fast" or "lean", not {mode!r}.')
    check_budget(memory_budget)
    if mode == "lean" or not inputs.need_grad():
        return False
    if mode == "fast":
        return True
    hidden = inputs.hidden
    if memory_budget is None:
        # The budget is a share of total, not free, memory, so that the same call always takes the same path.
        memory_budget = (
            torch.cuda.get_device_properties(hidden.device).total_memory // 4 if hidden.is_cuda else CPU_BUDGET
        )
    return bool(hidden.shape[0] * inputs.weight.shape[0] * hidden.element_size() <= memory_budget)


def _entropy(odds: Tensor, others_entropy: Tensor) -> Tensor:
    """Returns the entropy: that of "target or not", plus the non-targets' own, weighted by their probability."""
    odds = odds.clamp(-200, 200)  # changes neither probability in fp32, and keeps 0 · inf out
    log_target, log_others = logsigmoid(odds), logsigmoid(-odds)
    return log_others.exp() * (others_entropy - log_others) - log_target.exp() * log_target
