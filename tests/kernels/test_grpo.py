"""`linear_grpo_loss` against the objective written out and differentiated by autograd."""

import pytest
import torch
from tests.kernels.reference import BF16, FP16, FP32, make_case, plain_logp, relative_error

from rollcall_kernels import linear_grpo_loss

budgets = pytest.mark.parametrize("budget", [None, 0], ids=["at-once", "chunked"])


def plain_loss(hidden, weight, targets, bias, *, advantages, token_weights, old_logp, clip_low, clip_high, temperature):
    logp = plain_logp(hidden, weight, targets, bias, temperature=temperature)
    ratio = (logp - (logp.detach() if old_logp is None else old_logp)).exp()
    objective = torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    return -(objective * token_weights * (targets != -100)).sum(), logp.detach()


def rl_batch(device, dtype, on_policy=False):
    """Has prompt tokens, a tied group, an ignored token, and ratios clipped on either side."""
    case = make_case(device, dtype, tokens=27, vocab=300, bias=True, temperature=0.8)
    case.targets[20] = -100
    advantages, weights = case.logp_grad.clone(), torch.full_like(case.logp_grad, 1 / 27)
    advantages[10:13], weights[:4] = 0, 0
    drift = torch.tensor([-0.5, -0.1, 0.1, 0.5], device=device).repeat(7)[:27]
    logp = plain_logp(case.hidden.float(), case.weight.float(), case.targets, case.bias.float(), temperature=0.8)
    terms = {"advantages": advantages, "token_weights": weights, "old_logp": None if on_policy else logp + drift}
    return case, {**terms, "clip_low": 0.2, "clip_high": 0.28, "temperature": 0.8}


def run_loss(case, function=linear_grpo_loss, scale=0.37, **options):
    hidden, weight, bias = case.leaves()
    loss, logp = function(hidden, weight, case.targets, bias, **options)
    assert not logp.requires_grad
    (loss * scale).backward()
    return {"loss": loss.detach(), "logp": logp, "hidden": hidden.grad, "weight": weight.grad, "bias": bias.grad}


@budgets
@pytest.mark.parametrize(("dtype", "on_policy"), [(BF16, False), (FP32, False), (FP32, True)], ids=str)
def test_matches_the_written_objective(device, dtype, on_policy, budget):
    case, terms = rl_batch(device, dtype, on_policy)
    exact, eager = run_loss(case.as_dtype(torch.float64), plain_loss, **terms), run_loss(case, plain_loss, **terms)
    for name, value in run_loss(case, memory_budget=budget, **terms).items():
        assert relative_error(value, exact[name]) <= max(relative_error(eager[name], exact[name]), 2e-5), name


@budgets
def test_dual_clip_bounds_the_loss_of_a_negative_advantage(device, budget):
    case, terms = rl_batch(device, FP32)
    terms["old_logp"][terms["advantages"].argmin()] = -1e4  # its ratio would overflow

    def dual_clipped(*tensors, advantages, token_weights, old_logp, **_):
        logp = plain_logp(*tensors, temperature=0.8)
        ratio = (logp - old_logp).clamp(max=5).exp()
        ratio = torch.where(advantages < 0, ratio.clamp(0.8, 1.5), ratio.clamp(max=1.28))
        return -(ratio * advantages * token_weights * (case.targets != -100)).sum(), logp.detach()

    exact = run_loss(case.as_dtype(torch.float64), dual_clipped, **terms)
    for name, value in run_loss(case, memory_budget=budget, dual_clip=1.5, **terms).items():
        assert relative_error(value, exact[name]) < 2e-5, name


def test_fp16_loss_scaling_saves_small_gradients(device):
    case, terms = rl_batch(device, FP16)
    terms["token_weights"] *= 2**-20
    exact = run_loss(case.as_dtype(torch.float64), plain_loss, scale=2**20, **terms)
    results = run_loss(case, scale=2**20, memory_budget=0, **terms)
    assert all(relative_error(value, exact[name]) < 1e-3 for name, value in results.items())


@budgets
def test_scaled_gradient_goes_into_main_grad(device, budget):
    case, terms = rl_batch(device, BF16)
    main_grad = torch.ones_like(case.weight, dtype=FP32)
    assert run_loss(case, memory_budget=budget, main_grad=main_grad, **terms)["weight"] is None
    assert relative_error(main_grad - 1, run_loss(case.as_dtype(torch.float64), plain_loss, **terms)["weight"]) < 2e-3


@budgets
def test_only_tied_groups_give_exactly_zero(device, budget):
    case, terms = rl_batch(device, BF16)
    terms["advantages"][:], terms["old_logp"][:] = 0, torch.nan
    results = run_loss(case, memory_budget=budget, **terms)
    assert results.pop("logp").min() < -1
    assert not any(value.any() for value in results.values())


def test_frozen_head_and_padding(device):
    case, terms = rl_batch(device, FP32)
    expected = run_loss(case, plain_loss, **terms)
    case.weight, case.bias = torch.cat([case.weight, case.weight[:9] * 99]), torch.cat([case.bias, case.bias[:9]])
    terms |= {"memory_budget": 0, "global_vocab_size": 300}
    assert not run_loss(case, **terms)["weight"][300:].any()
    (linear_grpo_loss(case.hidden.requires_grad_(), case.weight, case.targets, case.bias, **terms)[0] * 0.37).backward()
    assert relative_error(case.hidden.grad, expected["hidden"]) < 2e-5


def test_second_backward_is_refused_when_chunked(device):
    case, terms = rl_batch(device, BF16)
    loss, _ = linear_grpo_loss(*case.leaves()[:2], case.targets, memory_budget=0, **terms)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="build the loss from linear_logp"):
        loss.backward()


@budgets
@pytest.mark.parametrize(("dtype", "sum_dtype"), [(BF16, FP32), (BF16, BF16), (FP16, FP32)], ids=str)
def test_a_known_scale_gives_the_same_gradients(device, budget, dtype, sum_dtype):
    case, terms = rl_batch(device, dtype)
    exact = run_loss(case.as_dtype(torch.float64), plain_loss, scale=6, **terms)
    main_grad = torch.full_like(case.weight, 2**-6, dtype=sum_dtype)
    results = run_loss(case, scale=6, loss_scale=6, memory_budget=budget, main_grad=main_grad, **terms)
    for name, value in (results | {"weight": main_grad.float() - 2**-6}).items():
        assert relative_error(value, exact[name]) < 1e-2, name


@budgets
def test_another_scale_than_the_known_one_is_refused(budget):
    case, terms = rl_batch("cpu", FP32)
    with pytest.raises(RuntimeError, match="another gradient than its loss_scale"):
        run_loss(case, scale=2, loss_scale=1, memory_budget=budget, main_grad=torch.zeros_like(case.weight), **terms)
