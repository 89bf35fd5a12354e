"""Inputs for the kernel's tests, and the plain formulas that judge it."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from rollcall_kernels import linear_logp

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass
class Case:
    hidden: torch.Tensor
    weight: torch.Tensor
    targets: torch.Tensor
    bias: torch.Tensor | None
    logp_grad: torch.Tensor
    entropy_grad: torch.Tensor | None
    temperature: float

    def leaves(self, dtype=None):
        tensors = (self.hidden, self.weight, self.bias)
        return [None if t is None else t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors]

    def as_dtype(self, dtype):
        hidden, weight, bias = self.leaves(dtype)
        return replace(self, hidden=hidden, weight=weight, bias=bias)


def make_case(device, dtype=BF16, tokens=19, width=64, vocab=700, *, bias=False, entropy=False, temperature=1.0):
    generator = torch.Generator(device).manual_seed(tokens + width + vocab)

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=device)

    return Case(
        hidden=normal(tokens, width).to(dtype),
        weight=(normal(vocab, width) * 2 / width**0.5).to(dtype),
        targets=torch.randint(vocab, (tokens,), generator=generator, device=device),
        bias=normal(vocab).to(dtype) if bias else None,
        logp_grad=normal(tokens),
        entropy_grad=normal(tokens) if entropy else None,
        temperature=temperature,
    )


def plain_logp(hidden, weight, targets, bias=None, *, temperature=1.0, return_entropy=False):
    logits = functional.linear(hidden, weight, bias)
    logps = (logits.to(torch.promote_types(logits.dtype, FP32)) / temperature).log_softmax(-1)
    counted = targets != -100
    logp = logps.gather(-1, (targets * counted)[..., None])[..., 0].where(counted, 0.0)
    return (logp, -(logps.exp() * logps.clamp(min=-1e30)).sum(-1) * counted) if return_entropy else logp


def run(case, function=linear_logp, **options):
    """The outputs and gradients, by name."""
    hidden, weight, bias = case.leaves()
    entropy = case.entropy_grad is not None
    out = function(hidden, weight, case.targets, bias, temperature=case.temperature, return_entropy=entropy, **options)
    logp, entropies = out if entropy else (out, None)
    ((logp * case.logp_grad).sum() + ((entropies * case.entropy_grad).sum() if entropy else 0)).backward()
    results = {"logp": logp, "entropy": entropies, "hidden": hidden.grad, "weight": weight.grad}
    results["bias"] = None if bias is None else bias.grad
    return {name: value.detach() for name, value in results.items() if value is not None}


def relative_error(value, exact):
    return float((value.double() - exact).norm() / exact.double().norm().clamp(min=1e-300))


def assert_exact(case, results, *, slack=1.0):
    """Log-probs within 2e-4 plus 1e-5 of the largest logit; gradients no worse than eager PyTorch's in that dtype."""
    wide = case.as_dtype(torch.float64)
    exact, eager = run(wide, plain_logp), run(case, plain_logp)
    assert results.keys() == exact.keys()
    logits = functional.linear(wide.hidden, wide.weight, wide.bias).detach() / case.temperature
    tolerance = 2e-4 + 1e-5 * float(logits.nan_to_num(neginf=0).abs().max())
    for name, value in results.items():
        assert value.shape == exact[name].shape
        if name in ("logp", "entropy"):
            assert value.dtype == FP32
            assert float((value - exact[name]).abs().max()) <= tolerance, name
        else:
            assert value.dtype == eager[name].dtype
            # In fp32 both are down to the rounding of the logits, where either may win.
            allowed = max(slack * relative_error(eager[name], exact[name]), tolerance / 10)
            assert relative_error(value, exact[name]) <= allowed, name
