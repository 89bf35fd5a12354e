"""fla's kernels give what the plain delta rule does, and are used only where their backward pass runs.

Without a GPU, the first test runs with TRITON_INTERPRET=1. It needs fla-core, which the overlays have.
"""

import importlib.util
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from tests.runner.test_locks import pins
from torch.utils.checkpoint import checkpoint

from rollcall.spec.releases import OVERLAYS
from rollcall_runner.training.model import delta_rule as rule
from rollcall_runner.training.model.attention_passes import Runs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_tried(monkeypatch):
    monkeypatch.setattr(rule, "_tried", {})


def fit_the_interpreter(monkeypatch):
    """It cannot time a kernel's variants, and counts its loops in Python's integers, which have no `to`."""
    import triton.language as tl

    def steps(*bounds):
        is_in_kernel = any(isinstance(each, tl.tensor) for each in bounds)
        return (tl.full((), n, tl.int32) for n in range(*bounds)) if is_in_kernel else range(*bounds)

    monkeypatch.setenv("FLA_CACHE_RESULTS", "0")
    monkeypatch.setattr("triton.runtime.Autotuner.prune_configs", lambda tuner, _: tuner.configs[:1])
    monkeypatch.setattr("triton.runtime.Autotuner._bench", lambda *_, **__: [0.0])
    monkeypatch.setattr("fla.ops.common.chunk_delta_h.range", steps, raising=False)


@pytest.mark.parametrize("value_heads", [2, 4])
def test_flas_kernels_agree_with_the_plain_rule(monkeypatch, value_heads):
    if not importlib.util.find_spec("fla"):
        pytest.skip("needs fla-core")
    if not ((on_gpu := torch.cuda.is_available()) or os.environ.get("TRITON_INTERPRET")):
        pytest.skip("needs a GPU, or Triton's interpreter")
    device, dtype, size, bound = ("cuda", torch.bfloat16, 128, 0.02) if on_gpu else ("cpu", torch.float32, 32, 1e-4)
    if not on_gpu:
        fit_the_interpreter(monkeypatch)
    torch.manual_seed(0)
    runs = Runs.of(0, [70, 1, 64, 130], torch.device(device))
    query, key = torch.nn.functional.normalize(torch.randn(2, 265, 2, size), dim=3).to(device, dtype)
    value, weights = torch.randn(2, 265, value_heads, size).to(device, dtype)
    decay, beta = torch.rand(2, 265, value_heads, device=device)
    inputs = [each.clone().requires_grad_() for each in (query, key, value, -0.1 * decay, beta.to(dtype))]

    def results(with_kernels):
        monkeypatch.setattr(rule, "has_flash", lambda _: with_kernels)
        output = rule.delta_rule(inputs, runs)
        return [each.float() for each in (output, *torch.autograd.grad(output, inputs, weights))]

    assert rule._kernels_run(inputs, runs)
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(results(True), results(False), strict=True)]
    assert all(error < bound for error in errors), errors


@pytest.mark.parametrize("mode", ["recomputing", "inference"])
@pytest.mark.parametrize("fault", [None, "absent", "incompatible headers"])
def test_the_kernels_are_taken_only_if_their_backward_pass_runs(monkeypatch, caplog, mode, fault):
    def fail(_):
        raise ValueError("source\n" * 1000 + fault)

    def kernel(query, key, value, log_decay, beta, cu_seqlens):
        output = query * key * value * (log_decay * beta)[..., None]
        if fault:
            output.register_hook(fail)
        return output, None

    stand_in = None if fault == "absent" else SimpleNamespace(chunk_gated_delta_rule=kernel)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", stand_in)
    monkeypatch.setattr(rule, "has_flash", lambda _: True)
    inputs = [torch.full((5, 1, 2)[:dims], 0.5, requires_grad=True) for dims in (3, 3, 3, 2, 2)]
    runs = Runs.of(0, [5], torch.device("cpu"))
    if mode == "recomputing":
        output = checkpoint(rule.delta_rule, inputs, runs, use_reentrant=False)
        output.sum().backward()
    else:
        with torch.inference_mode():
            output = rule.delta_rule([each.clone() for each in inputs], runs)
    assert output.equal(rule._in_chunks(*inputs, [5]) if fault else torch.full((5, 1, 2), 0.5**5))
    assert [len(message) < 1200 and "plain PyTorch" in message for message in caplog.messages] == [True] * bool(fault)


@pytest.mark.parametrize("lock", OVERLAYS)
def test_an_overlay_has_the_kernels_and_leaves_their_compiler_to_the_image(lock):
    locked = pins(f"images/{lock}")
    assert locked["fla-core"] == "0.5.2"
    assert not locked.keys() & {"tilelang", "einops", "apache-tvm-ffi"}
