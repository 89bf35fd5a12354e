"""Chooses the back end for a call."""

import functools
import importlib.util
import os

import torch
from torch import Tensor

from rollcall_kernels.inputs import compute_dtype
from rollcall_kernels.state import Backend
from rollcall_kernels.torch_backend import TorchBackend


def backend_for(hidden: Tensor, lm_head_weight: Tensor) -> str:
    """Names the back end that a call with these tensors would use: "triton-tma", "triton" or "torch"."""
    return choose(hidden, lm_head_weight, compute_dtype(hidden, lm_head_weight)).name


def has_triton(device: torch.device) -> bool:
    return not isinstance(_backend(device, torch.bfloat16, True), TorchBackend)


def choose(hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> Backend:
    # TMA reads 16-byte units. A tensor that has to be cast or made contiguous is copied, and so aligned.
    fits_tma = (
        dtype.itemsize == 2
        and hidden.shape[-1] % 8 == 0
        and all(t.data_ptr() % 16 == 0 or t.dtype != dtype or not t.is_contiguous() for t in (hidden, weight))
    )
    return _backend(hidden.device, dtype, fits_tma)


@functools.cache
def _backend(device: torch.device, dtype: torch.dtype, fits_tma: bool) -> Backend:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if importlib.util.find_spec("triton") is None or (device.type == "cpu" and not interpreted):
        return TorchBackend()
    from rollcall_kernels.triton_backend import TritonBackend

    if interpreted:  # which runs TMA descriptors, but not Hopper's Gluon kernel
        return TritonBackend.for_gpu("sm100", 3, dtype, fits_tma)
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return TritonBackend.for_gpu(gpu.gcnArchName, gpu.multi_processor_count, dtype, fits_tma)
    if gpu.major < 8:  # Triton has no matrix instructions for these
        return TorchBackend()
    return TritonBackend.for_gpu(f"sm{gpu.major}{gpu.minor}", gpu.multi_processor_count, dtype, fits_tma)
