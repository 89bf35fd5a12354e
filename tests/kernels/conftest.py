import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On "cpu" this is the PyTorch back end, or the Triton source where test_interpreter.py runs the test."""
    return request.param


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, threads only wait for each other, and on a busy machine for long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def small_thresholds(request, monkeypatch):
    """Makes small inputs take the paths of large ones: several slabs, several chunks, skipped tokens."""
    if request.node.path.name == "test_gpu.py":
        return
    monkeypatch.setattr("rollcall_kernels.backward.SLAB_BYTES", 0)
    monkeypatch.setattr("rollcall_kernels.backward.SLAB_COLUMNS", 512)
    monkeypatch.setattr("rollcall_kernels.backward.WORTH_A_SYNC", 0)
    monkeypatch.setattr("rollcall_kernels.logp.FEW_TOKENS", 0)
    monkeypatch.setattr("rollcall_kernels.grpo.CHUNK_STEP", 8)
    monkeypatch.setattr("rollcall_kernels.torch_backend.SLAB", 256)
    monkeypatch.setattr("rollcall_kernels.triton_backend.SUMS_BYTES", 0)
    monkeypatch.setattr("rollcall_kernels.triton_backend.LIVE_BLOCK", 16)


@pytest.fixture(autouse=True)
def bf16_in_the_interpreter(monkeypatch):
    """Triton 3.6's interpreter multiplies bf16 matrices as integers and truncates to bf16. A card does neither."""
    if not INTERPRETED:
        return
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    convert, dot = interpreter._convert_float, interpreter.InterpreterBuilder.create_dot

    def round_to_nearest(data, source, destination, rounding):
        if (source, destination) == (tl.float32, tl.bfloat16):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        if (source, destination) == (tl.bfloat16, tl.float32):
            return data.astype(np.uint32) << 16
        return convert(data, source, destination, rounding)

    def dot_in_fp32(builder, a, b, *rest):
        return dot(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)

    monkeypatch.setattr(interpreter, "_convert_float", round_to_nearest)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_in_fp32)
