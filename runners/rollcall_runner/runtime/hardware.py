"""Chooses the device and the floating-point type that a job computes in."""

from __future__ import annotations

import ctypes
import logging

import torch

from rollcall.spec import UserError
from rollcall_runner.runtime.environment import trainers_allocator_options

log = logging.getLogger(__name__)
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def claim_device(gpus: int, rank: int) -> torch.device:
    """Selects this rank's device. `gpus` and `rank` are node-local."""
    if gpus == 0:
        _keep_freed_memory()
        return torch.device("cpu")
    if torch.cuda.device_count() < gpus or not torch.cuda.is_available():
        raise UserError(
            f"the job asks for {gpus} GPU(s) here, but PyTorch {torch.__version__} cannot use that many. Check "
            "`nvidia-smi` on the node, and that its driver is new enough for this PyTorch; or use a runner without "
            "GPUs."
        )
    return torch.device("cuda", rank)


def avoid_fragmentation(device: torch.device) -> None:
    """Turns on expandable segments, since micro-batches of varying size fragment fixed ones until a job fails.

    What is allocated from now on cannot be shared with vLLM, so the weight bucket must exist already.
    """
    if device.type == "cuda":
        torch._C._accelerator_setAllocatorSettings(trainers_allocator_options())


def usable_precision(precision: str, device: torch.device) -> str:
    """Falls back to fp32 on a processor without bf16 instructions, which emulates them many times more slowly."""
    if precision == "bf16" and device.type == "cpu" and not _has_bf16_instructions():
        log.info("This processor has no bf16 instructions: computing in fp32.")
        return "fp32"
    return precision


def _has_bf16_instructions() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _keep_freed_memory() -> None:
    """Stops glibc from returning each large tensor to the kernel, after which the next faults in page by page."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
