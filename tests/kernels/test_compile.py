"""Under torch.compile: one whole graph for every token count, and eager's numbers."""

import pytest
import torch
from tests.kernels.reference import FP32, assert_exact, make_case, relative_error, run
from tests.kernels.test_grpo import rl_batch, run_loss

from rollcall_kernels import linear_grpo_loss, linear_logp

pytestmark = pytest.mark.slow


@pytest.fixture
def compiler(device):
    torch.compiler.reset()
    # Inductor's C++ build would take most of a minute on a CPU, and adds nothing to how the operators are traced.
    return "inductor" if device == "cuda" else "aot_eager"


@pytest.mark.parametrize(("mode", "extras"), [("auto", False), ("fast", True), ("lean", True)])
def test_one_graph_for_every_token_count(device, compiler, mode, extras):
    compiled = torch.compile(linear_logp, backend=compiler, fullgraph=True, dynamic=True)
    for tokens in (9, 16, 131):
        case = make_case(device, tokens=tokens, bias=extras, entropy=extras)
        case.logp_grad[::2] = 0
        with torch.compiler.set_stance("default" if tokens == 9 else "fail_on_recompile"):
            assert_exact(case, run(case, compiled, mode=mode))


def test_second_backward_does_not_reuse_spent_exponentials(device, compiler):
    case = make_case(device, FP32)
    hidden, weight, _ = case.leaves()
    with torch._functorch.config.patch(donated_buffer=False):
        logp = torch.compile(linear_logp, backend=compiler, fullgraph=True)(hidden, weight, case.targets)
        torch.autograd.grad(logp[9:].sum(), hidden, retain_graph=True)
        logp.backward(case.logp_grad)
    assert_exact(case, {"logp": logp.detach(), "hidden": hidden.grad, "weight": weight.grad})


def test_main_grad(device, compiler):
    case = make_case(device, FP32)
    main_grad = torch.zeros_like(case.weight)
    run(case, torch.compile(linear_logp, backend=compiler), main_grad=main_grad)
    assert relative_error(main_grad, run(case)["weight"]) < 1e-5


@pytest.mark.parametrize("budget", [None, 0], ids=["at-once", "chunked"])
def test_fused_loss(device, compiler, budget):
    case, terms = rl_batch(device, FP32)
    compiled = torch.compile(linear_grpo_loss, backend=compiler, fullgraph=budget is None)
    expected = run_loss(case, **terms)
    for name, value in run_loss(case, compiled, memory_budget=budget, **terms).items():
        assert relative_error(value, expected[name]) < 1e-5, name
