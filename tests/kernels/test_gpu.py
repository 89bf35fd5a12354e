"""What only a card can show: real sizes, memory, host synchronisation and device assertions."""

import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import torch
from tests.kernels.reference import BF16, FP16, FP32, assert_exact, make_case, plain_logp, relative_error, run

from rollcall_kernels import linear_grpo_loss, linear_logp
from rollcall_kernels.triton_backend import TritonBackend

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
modes = pytest.mark.parametrize("mode", ["fast", "lean"])
QWEN = {"width": 2048, "vocab": 151_936}
MIB = 2**20


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


def fused_loss(hidden, weight, targets, advantages):
    return linear_grpo_loss(hidden, weight, targets, advantages=advantages, token_weights=torch.ones_like(advantages))


@modes
@pytest.mark.parametrize(("dtype", "extras"), [(BF16, False), (BF16, True), (FP16, False), (FP32, False)], ids=str)
def test_a_real_head(monkeypatch, mode, dtype, extras):
    monkeypatch.setattr("rollcall_kernels.backward.WORTH_A_SYNC", 0)
    case = make_case("cuda", dtype, 600, **QWEN, bias=extras, entropy=extras)
    case.logp_grad[::3] = 0
    assert_exact(case, run(case, mode=mode))


@modes
@pytest.mark.parametrize("arch", ["sm80", "sm100"])
def test_other_cards_kernels_at_size(monkeypatch, mode, arch):
    if arch == "sm100" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs TMA")
    monkeypatch.setattr("rollcall_kernels.backends.choose", lambda *_: TritonBackend.for_gpu(arch, 108, BF16, True))
    case = make_case("cuda", BF16, 1100, 2048, 50_257)
    assert_exact(case, run(case, mode=mode))


@pytest.mark.parametrize("path", ["fast", "fast-dense", "lean", "portable", "fused-loss"])
def test_offsets_past_32_bits(monkeypatch, path):
    case = make_case("cuda", BF16, 20_480, **QWEN)
    last = slice(-256, None)
    # Scaled to nothing, the other tokens still have to be worked on; set to zero, the last rows move to the front.
    case.logp_grad[:-256] *= 0 if path in ("fast", "portable") else 1e-12
    if path == "portable":
        backend = TritonBackend.for_gpu("sm80", 108, BF16, True)
        monkeypatch.setattr("rollcall_kernels.backends.choose", lambda *_: backend)
    if path == "fused-loss":
        hidden, weight, _ = case.leaves()
        loss, logp = fused_loss(hidden, weight, case.targets, -case.logp_grad)
        loss.backward()
        results = {"logp": logp, "hidden": hidden.grad, "weight": weight.grad}
    else:
        results = run(case, mode="lean" if path == "lean" else "fast")
    results["logp"], results["hidden"] = results["logp"][last], results["hidden"][last]
    tail = replace(case, hidden=case.hidden[last], targets=case.targets[last], logp_grad=case.logp_grad[last])
    assert_exact(tail, results)


@modes
def test_same_bits_at_size(mode):
    case = make_case("cuda", BF16, 4096, **QWEN)
    case.targets[::2] %= 50
    first, second = run(case, mode=mode), run(case, mode=mode)
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_fp32_main_grad_at_size():
    case = make_case("cuda", BF16, 1100, **QWEN)
    main_grad = torch.zeros_like(case.weight, dtype=FP32)
    for mode in ("fast", "lean"):
        run(case, mode=mode, main_grad=main_grad)
    assert relative_error(main_grad / 2, run(case.as_dtype(FP32), plain_logp)["weight"]) < 3e-4


def steps(case):
    hidden, weight, _ = case.leaves()

    def with_backward(mode):
        torch.autograd.grad(linear_logp(hidden, weight, case.targets, mode=mode), (hidden, weight), case.logp_grad)

    return {
        "forward": lambda: linear_logp(case.hidden, case.weight, case.targets),
        "fast": lambda: with_backward("fast"),
        "lean": lambda: with_backward("lean"),
        "loss": lambda: torch.autograd.grad(
            fused_loss(hidden, weight, case.targets, case.logp_grad)[0], (hidden, weight)
        ),
    }


@pytest.mark.parametrize("tokens", [4096, 16_384])
def test_memory(tokens):
    case = make_case("cuda", BF16, tokens, **QWEN)
    limits = {"forward": 64 * MIB, "fast": 1.05 * tokens * QWEN["vocab"] * 2, "lean": 320 * MIB, "loss": 1536 * MIB}
    for name, step in steps(case).items():
        step()  # cuBLAS takes its workspace once
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated() + (0 if name == "forward" else case.hidden.nbytes + case.weight.nbytes)
        step()
        assert torch.cuda.max_memory_allocated() - held <= limits[name], name


def test_waits_for_the_card_at_most_once(monkeypatch):
    wait = torch.cuda.Event.synchronize

    def noted_wait(event):  # PyTorch's debug mode misses this kind
        warnings.warn("called a synchronizing event", stacklevel=1)
        wait(event)

    monkeypatch.setattr(torch.cuda.Event, "synchronize", noted_wait)
    case = make_case("cuda", BF16, 8192, **QWEN)
    case.logp_grad[::2] = 0
    for name, step in steps(case).items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
        assert waits == (0 if name == "forward" else 1), name


def test_target_outside_the_vocabulary_is_a_device_assertion():
    program = (
        "import torch, rollcall_kernels; x = torch.ones(4, 64, device='cuda').bfloat16();"
        "print(rollcall_kernels.linear_logp(x, x, torch.tensor([0, 1, 4, 2], device='cuda')).tolist())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert "target_ids must be in the vocabulary" in done.stdout + done.stderr


def test_a_group_of_one_over_nccl(monkeypatch, tmp_path):
    monkeypatch.setattr("rollcall_kernels.logp.unless_alone", lambda group: group)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        case = make_case("cuda", BF16, 600, **QWEN)
        assert_exact(case, run(case, tp_group=torch.distributed.group.WORLD))
    finally:
        torch.distributed.destroy_process_group()
