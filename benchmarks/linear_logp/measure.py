"""Measures time, memory and error at one shape."""

import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from benchmarks.linear_logp.contenders import OURS, Logp, eager
from torch import Tensor

from rollcall_kernels import linear_grpo_loss

Step = Callable[[], Any]
Judge = Callable[[Any], float | None]
# A GPU at its power limit sets its clock by the last few milliseconds, so each turn is at least this long.
TURN_MS = 30
CHECKED_TOKENS = 512
IN_TRAINING = "with main_grad"  # its head's gradient is there before it starts


class Shape(NamedTuple):
    tokens: int
    hidden: int
    vocab: int


class Problem:
    """Holds random bf16 inputs whose logits have a standard deviation of 2."""

    def __init__(self, shape: Shape) -> None:
        torch.manual_seed(0)
        self.shape = shape
        self.hidden = torch.randn(shape.tokens, shape.hidden, device="cuda").bfloat16().requires_grad_()
        weight = torch.randn(shape.vocab, shape.hidden, device="cuda") * 2 / shape.hidden**0.5
        self.weight = weight.bfloat16().requires_grad_()
        self.targets = torch.randint(shape.vocab, (shape.tokens,), device="cuda")
        self.upstream = torch.randn(shape.tokens, device="cuda")

    def forward(self, logp: Logp) -> Tensor:
        with torch.no_grad():
            return logp(self.hidden, self.weight, self.targets)

    def both(self, logp: Logp, upstream: Tensor | None = None) -> tuple[Tensor, ...]:
        out = logp(self.hidden, self.weight, self.targets)
        return torch.autograd.grad(out, (self.hidden, self.weight), self.upstream if upstream is None else upstream)

    def fused_loss(self, old_logp: Tensor, main_grad: Tensor | None = None) -> tuple[Tensor, ...]:
        """Given `main_grad`, it calls the loss as the trainer does."""
        terms = {"advantages": -self.upstream, "token_weights": torch.ones_like(old_logp), "old_logp": old_logp}
        terms |= {} if main_grad is None else {"main_grad": main_grad, "loss_scale": 1.0}
        loss, _ = linear_grpo_loss(self.hidden, self.weight, self.targets, **terms)
        return torch.autograd.grad(loss, (self.hidden, self.weight), allow_unused=True)

    @torch.no_grad()
    def bare_products(self, count: int) -> None:
        logits = self.hidden @ self.weight.T
        if count == 3:
            logits @ self.weight, logits.T @ self.hidden


def measure(shape: Shape, peers: dict[str, Logp], seconds: float) -> dict[str, Any]:
    problem = Problem(shape)
    forward = {"cuBLAS": partial(problem.bare_products, 1), "linear_logp": partial(problem.forward, OURS["fast"])}
    forward |= {name: partial(problem.forward, logp) for name, logp in peers.items()}
    both: dict[str, Step] = {"cuBLAS": partial(problem.bare_products, 3)}
    both |= {name: partial(problem.both, logp) for name, logp in OURS.items()}
    both["fused loss"] = partial(problem.fused_loss, problem.forward(OURS["fast"]))
    both[IN_TRAINING] = partial(both["fused loss"], torch.zeros_like(problem.weight, dtype=torch.float32))
    both |= {name: partial(problem.both, logp) for name, logp in peers.items()}
    gradients = problem.hidden.nbytes + problem.weight.nbytes
    logp_error, gradient_error = _judges(problem)
    return {
        "shape": shape._asdict(),
        "forward": _race(forward, logp_error, 0, seconds / 4),
        "both": _race(both, gradient_error, gradients, seconds * 3 / 4),
        "backward_ms": _sparse_backward(problem),
    }


def _race(steps: dict[str, Step], judge: Judge, gradient_bytes: int, seconds: float) -> dict[str, dict[str, Any]]:
    """Returns each step's medians over rounds that run every step once, in a new order each round."""
    results: dict[str, dict[str, Any]] = {}
    first_ms = {}
    for name, step in steps.items():
        try:
            results[name] = {"error": judge(step())}
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated() + gradient_bytes * (name != IN_TRAINING)
            first_ms[name] = _milliseconds(step, 1)
            results[name]["mib"] = max(torch.cuda.max_memory_allocated() - held, 0) / 2**20
        except Exception as error:  # a peer may refuse a shape, or run out of memory, in any way it likes
            results[name] = {"failed": f"{type(error).__name__}: {str(error)[:60]}"}
    # More rounds would not change the rank of a step that is several times, and whole turns, behind.
    limit = max(2 * first_ms["cuBLAS"], first_ms["cuBLAS"] + 2 * TURN_MS)
    samples = {name: [] if ms < limit else [ms] for name, ms in first_ms.items()}
    close = [name for name, ms in first_ms.items() if ms < limit]
    order, deadline, rounds = random.Random(0), time.monotonic() + seconds, 0
    while rounds < 3 or time.monotonic() < deadline:
        for name in order.sample(close, len(close)):
            samples[name].append(_milliseconds(steps[name], math.ceil(TURN_MS / first_ms[name])))
        rounds += 1
    for name, times in samples.items():
        results[name] |= {"ms": statistics.median(times), "spread_ms": statistics.pstdev(times), "turns": len(times)}
    return results


def _milliseconds(step: Step, calls: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if calls > 1:
        step()  # the GPU is then busy when the clock starts, as it is in a training step
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def _judges(problem: Problem) -> tuple[Judge, Judge]:
    """Returns judges of the log-prob error and the hidden gradient's error, against fp32 on the last tokens."""
    last = slice(-CHECKED_TOKENS, None)
    hidden = problem.hidden.detach()[last].float().requires_grad_()
    logp = eager(hidden, problem.weight.detach().float(), problem.targets[last])
    (grad,) = torch.autograd.grad(logp, hidden, problem.upstream[last])
    return (
        lambda out: None if out is None else float((out[last] - logp.detach()).abs().max()),
        lambda out: None if out is None else float((out[0][last] - grad).norm() / grad.norm()),
    )


def _sparse_backward(problem: Problem) -> dict[str, float]:
    """Times the backward pass alone: dense, and with a zero gradient for a random half of the tokens."""
    tokens = problem.shape.tokens
    upstreams = {"dense": problem.upstream, "half": problem.upstream * (torch.randperm(tokens, device="cuda") % 2)}
    samples: dict[str, list[float]] = {}
    for _ in range(2 if tokens > 2**15 else 7):
        for mode, logp in OURS.items():
            for kind, upstream in upstreams.items():
                out = logp(problem.hidden, problem.weight, problem.targets)
                backward = partial(torch.autograd.grad, out, (problem.hidden, problem.weight), upstream)
                samples.setdefault(f"{mode} {kind}", []).append(_milliseconds(backward, 1))
    return {name: statistics.median(times) for name, times in samples.items()}
