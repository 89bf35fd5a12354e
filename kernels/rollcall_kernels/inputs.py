"""Checks the arguments and brings them into one form."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from rollcall_kernels.state import BAD_TARGET, IGNORED_TARGET, Head

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class UnsupportedInput(ValueError):
    """The call is well formed, but no back end takes its dtypes or device. The caller may fall back."""


class Options(NamedTuple):
    temperature: float = 1.0
    vocab_start_index: int = 0
    global_vocab_size: int | None = None
    tp_group: ProcessGroup | None = None
    reduce_hidden_grad: bool = True
    main_grad: Tensor | None = None

    def real_rows(self, weight: Tensor) -> int:
        """Returns how many of this rank's rows are vocabulary and not padding."""
        if self.global_vocab_size is None:
            return weight.shape[0]
        return max(0, min(weight.shape[0], self.global_vocab_size - self.vocab_start_index))

    def head(self, weight: Tensor, bias: Tensor | None) -> Head:
        rows = self.real_rows(weight)
        if rows < weight.shape[0]:
            weight, bias = weight[:rows], None if bias is None else bias[:rows]
        return Head(weight, bias, 1 / self.temperature)


class Inputs(NamedTuple):
    """Holds a call's tensors, contiguous and with the tokens in one dimension."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor

    def need_grad(self) -> bool:
        trained = self.hidden.requires_grad or self.weight.requires_grad
        return torch.is_grad_enabled() and (trained or (self.bias is not None and self.bias.requires_grad))


def unless_alone(tp_group: ProcessGroup | None) -> ProcessGroup | None:
    """Returns the group, or None if it has one rank. Megatron has a group even without tensor parallelism."""
    return tp_group if tp_group is not None and tp_group.size() > 1 else None


def compute_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """Returns the dtype of the matrix products: the tensors' own, or autocast's as for `F.linear`."""
    device = hidden.device.type
    if device not in ("cpu", "cuda"):
        raise UnsupportedInput(f"hidden is on {hidden.device}; the back ends run on CPUs and on CUDA or ROCm GPUs.")
    if weight.device != hidden.device:
        raise ValueError(f"hidden is on {hidden.device} but lm_head_weight is on {weight.device}.")
    for name, tensor in (("hidden", hidden), ("lm_head_weight", weight)):
        if tensor.dtype not in DTYPES:
            raise UnsupportedInput(f"{name} is {tensor.dtype}; cast it to bfloat16, float16 or float32.")
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if hidden.dtype != weight.dtype:
        raise UnsupportedInput(f"hidden is {hidden.dtype} but lm_head_weight is {weight.dtype}; cast one to the other.")
    return hidden.dtype


def prepare(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, options: Options) -> Inputs:
    if weight.ndim != 2 or hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1] or weight.shape[1] == 0:
        raise ValueError(
            f"hidden must be [..., D] and lm_head_weight [V, D] with D ≥ 1; "
            f"they are {list(hidden.shape)} and {list(weight.shape)}."
        )
    dtype = compute_dtype(hidden, weight)
    check_tensor("target_ids", targets, hidden.shape[:-1], hidden.device)
    if targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool:
        raise ValueError(f"target_ids must be integers, not {targets.dtype}.")
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], hidden.device)
        if bias.dtype not in DTYPES:
            raise UnsupportedInput(f"bias is {bias.dtype}; cast it to bfloat16, float16 or float32.")
        bias = bias.contiguous()
    _check_options(options, weight)
    hidden = hidden if hidden.ndim == 2 else hidden.reshape(-1, hidden.shape[-1])
    targets = targets.reshape(-1).long().contiguous()
    return Inputs(hidden.to(dtype).contiguous(), weight.to(dtype).contiguous(), bias, targets)


def check_tensor(name: str, tensor: Tensor, shape: torch.Size, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}.")
    if tensor.device != device:
        raise ValueError(f"hidden is on {device} but {name} is on {tensor.device}.")


def check_targets(targets: Tensor, in_vocabulary: Tensor) -> None:
    valid = in_vocabulary | (targets == IGNORED_TARGET)
    if targets.is_cuda:
        torch._assert_async(valid.all(), BAD_TARGET)
    elif not valid.all():
        raise ValueError(f"{BAD_TARGET} One is {int(targets[~valid][0])}.")


def check_budget(memory_budget: int | None) -> None:
    if memory_budget is not None and not memory_budget >= 0:
        raise ValueError(f"memory_budget is a number of bytes and cannot be {memory_budget}.")


def _check_options(options: Options, weight: Tensor) -> None:
    if not 0 < options.temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {options.temperature}.")
    start, size, rows = options.vocab_start_index, options.global_vocab_size, weight.shape[0]
    if start < 0 or (size is not None and size < 1):
        raise ValueError(f"vocab_start_index must be ≥ 0 and global_vocab_size ≥ 1; they are {start} and {size}.")
    if options.tp_group is None:
        if start > 0 or (size is not None and size > rows):
            raise ValueError(
                f"lm_head_weight holds only tokens {start} to {start + rows - 1} of the vocabulary; "
                "pass the tp_group that holds the rest."
            )
        if rows == 0:
            raise ValueError("lm_head_weight has no rows.")
    if (main_grad := options.main_grad) is not None:
        check_tensor("main_grad", main_grad, weight.shape, weight.device)
        if main_grad.dtype not in (torch.float32, weight.dtype) or not main_grad.is_contiguous():
            raise ValueError(f"main_grad must be contiguous, and float32 or {weight.dtype} like lm_head_weight.")
