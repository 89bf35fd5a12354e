"""Compiles every kernel for cards that the tests do not have, with the arguments that real calls pass."""

from types import SimpleNamespace

import pytest
import triton
from tests.kernels.reference import BF16, FP32, make_case, run
from triton.backends.compiler import GPUTarget

from rollcall_kernels.backward import LiveRows
from rollcall_kernels.triton_backend import TritonBackend

KERNELS = {"target_logits", "logit_tiles", "merge_tiles", "kept_to_grads", "finish_hidden_grad", "add_target_grads"}
KERNELS |= {"token_grads", "live_rows"}
# Target, shared memory a block (sm80's tiles also serve sm86, sm89 and sm120, which have less), matrix instruction.
CARDS = {
    "sm80": (GPUTarget("cuda", 80, 32), 99 * 1024, "mma.sync"),
    "sm90": (GPUTarget("cuda", 90, 32), 227 * 1024, "wgmma"),
    "sm100": (GPUTarget("cuda", 100, 32), 227 * 1024, "tcgen05.mma"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024, "v_mfma"),
}


def compile_instead_of_launching(monkeypatch, arch, backend):
    """Returns the list that the compiled kernels will be appended to."""
    compiled, launch = [], triton.JITFunction.run
    card = SimpleNamespace(
        get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: CARDS[arch][0]
    )

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled.append(launch(kernel, *args, warmup=True, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr("rollcall_kernels.backends.choose", lambda *_: backend)
    # Nothing runs, so whatever would read a result is left out.
    monkeypatch.setattr("rollcall_kernels.triton_backend.check_targets", lambda *_: None)
    monkeypatch.setattr("rollcall_kernels.backward.LiveRows", lambda rows, _: LiveRows(rows.zero_(), lambda: 2))
    return compiled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype", "tma"),
    [
        ("sm80", BF16, False),
        ("sm80", FP32, False),
        ("sm90", BF16, True),
        ("sm100", BF16, True),
        ("gfx942", BF16, False),
    ],
    ids=str,
)
def test_compiles_once_for_any_token_count(monkeypatch, arch, dtype, tma):
    backend = TritonBackend.for_gpu(arch, 132, dtype, fits_tma=True)
    assert (backend.tma, backend.gluon) == (tma, arch == "sm90")
    compiled = compile_instead_of_launching(monkeypatch, arch, backend)

    def kernels_for(tokens):
        compiled.clear()
        for mode in ("fast", "lean"):
            run(make_case("cpu", dtype, tokens, 512, bias=True, entropy=True), mode=mode)
        return set(compiled)

    kernels = kernels_for(16)
    assert {kernel.name for kernel in kernels} == KERNELS
    _, shared_memory, instruction = CARDS[arch]
    for kernel in kernels:
        assert kernel.metadata.shared <= shared_memory, kernel.name
        if kernel.name == "logit_tiles":
            assembly = kernel.asm["amdgcn" if arch == "gfx942" else "ptx"]
            assert instruction in assembly
            assert ("cp.async.bulk.tensor" in assembly) == tma
    assert kernels_for(3) == kernels_for(301) == kernels
