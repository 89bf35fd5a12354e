"""Judges whether the fused log-prob is live, no worse than the native path, and clearly faster or smaller."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcall.evidence import run as metric
from rollcall.evidence.arms import Pair
from rollcall.evidence.figures import amount, change, number
from rollcall.evidence.gates.steps import Steps, means
from rollcall.evidence.intervals import ALPHA, Interval, correlated_mean, drifting_mean
from rollcall.evidence.objects import read_object, typed
from rollcall.evidence.verdict import FAIL, INCONCLUSIVE, NOTE, PASS, Condition, any_of, below, holds
from rollcall.wording import plural

MIN_GAIN = 0.02
TRIMMED_TIMINGS = 0.1
_ERROR_FACTOR = 1.5  # in 16 bits both paths' gradients are mostly rounding, of about the same size
# What may be added, by the job's precision. In bf16 a right kernel may round once more than the native path, and the
# layers below the head then round differently too.
_ALLOWANCES = {
    "fp32": {"log-prob error": 1e-4, "gradient error": 1e-4, "whole model's gradient": 1e-4},
    "bf16": {"log-prob error": 1e-4, "gradient error": 0.004, "whole model's gradient": 0.02},
}
_MODEL_GRADIENT_FACTOR = 5  # a difference at the head grows on its way down through 16-bit layers
_LEAST_GAP_MARGIN = 0.01
_NEEDED = (
    *(metric.LOGPROB, metric.LOSS, metric.REWARD, metric.GRAD_NORM, metric.GAP),
    *(metric.FALLBACKS, metric.FUSED_CALLS, metric.FUSED_TOKENS, metric.LOGPROB_S, metric.PEAK_VRAM),
)


@dataclass(frozen=True)
class _Path:
    logprob_mean: float
    logprob_error_mean: float
    logprob_error_max: float
    hidden_grad_error: float
    weight_grad_error: float | None  # None for a frozen head
    seconds: list[float]
    peak_bytes: float | None


@dataclass(frozen=True)
class _Paths:
    native: _Path
    fused: _Path


@dataclass(frozen=True)
class _ModelGradient:
    norm: float
    fused_to_native: float
    native_to_native: float


@dataclass(frozen=True)
class _FixedSamples:
    response_tokens: int
    fused_backend: str
    fused_calls: int
    fused_fallbacks: int
    model_gradient: _ModelGradient
    paths: _Paths


def kernel_conditions(pair: Pair, min_gain: float, pairs: int) -> Iterator[Condition]:
    """Judges a native run against a fused one.

    The gate's `pairs` share the risk, since each may raise a false alarm.
    """
    paths = [run.spec.setting("logp") for run in pair]
    if paths != ["native", "fused"]:
        figures = f"the baseline has logp={paths[0]} and the candidate logp={paths[1]}"
        yield Condition("arms", INCONCLUSIVE, figures, "the baseline is native and the candidate fused")
        return
    steps = Steps(pair)
    sound = [
        steps.enough(),
        steps.finite(_NEEDED, "log-prob, loss, reward, gradient norm, gap, counters, time and peak"),
    ]
    yield from sound
    fixed = _read_fixed_samples(pair.candidate)
    yield from _liveness(steps, fixed)
    if fixed is None:
        figures = f"{pair.candidate.id} has none; run it with `fixed-samples: true`, as a gated scenario does"
        yield Condition("fixed samples", INCONCLUSIVE, figures)
        return
    yield from _accuracy(fixed, _ALLOWANCES.get(pair.candidate.spec.precision, _ALLOWANCES["fp32"]))
    if all(each.verdict == PASS for each in sound):
        yield from _training(steps, fixed, ALPHA / pairs)
    yield _gain(fixed, min_gain)


def _read_fixed_samples(run: metric.Run) -> _FixedSamples | None:
    fields = read_object(path := run.folder.fixed_samples)
    fixed = None if fields is None else typed(fields, _FixedSamples, str(path))
    run.check_intact(path)
    return fixed


def _liveness(steps: Steps, fixed: _FixedSamples | None) -> Iterator[Condition]:
    candidate = steps.pair.candidate
    in_training, in_trial = max(candidate.column(metric.FALLBACKS).compressed(), default=0), 0
    figures = f"{in_training:g} in training"
    if fixed:
        in_trial = fixed.fused_fallbacks
        figures += f", {in_trial} on the fixed samples; back end {fixed.fused_backend}"
    values = {"training": float(in_training), "fixed_samples": in_trial}
    yield Condition("no fallback", holds(in_training == 0 and in_trial == 0), figures, "none, at any step", values)

    calls, tokens = (
        candidate.column(name)[steps.warm_up :].compressed() for name in (metric.FUSED_CALLS, metric.FUSED_TOKENS)
    )
    if calls.size and tokens.size and np.isfinite([calls.min(), tokens.min()]).all():
        figures = f"at least {plural(int(calls.min()), 'call')} and {plural(int(tokens.min()), 'token')} a step"
        values = {"fewest_calls": float(calls.min()), "fewest_tokens": float(tokens.min())}
        verdict = holds(calls.min() > 0 and tokens.min() > 0 and (not fixed or fixed.fused_calls > 0))
        yield Condition("fused path live", verdict, figures, "positive call and token deltas at each step", values)


def _accuracy(fixed: _FixedSamples, allowances: dict[str, float]) -> Iterator[Condition]:
    is_frozen = None in (fixed.paths.native.weight_grad_error, fixed.paths.fused.weight_grad_error)
    of_head = {} if is_frozen else {"output layer": "weight_grad_error"}
    for name, errors in {
        "log-prob error": {"mean": "logprob_error_mean", "largest": "logprob_error_max"},
        "gradient error": {"hidden states": "hidden_grad_error"} | of_head,
    }.items():
        rule = f"on the fixed samples, against fp32: at most {_ERROR_FACTOR} × native's + {allowances[name]:g}"
        found = {
            key: [getattr(path, key) for path in (fixed.paths.native, fixed.paths.fused)] for key in errors.values()
        }
        verdict = holds(all(fused <= _ERROR_FACTOR * native + allowances[name] for native, fused in found.values()))
        if not all(math.isfinite(native) for native, _ in found.values()):
            verdict = INCONCLUSIVE
        figures = "; ".join(f"{label} {found[key][0]:.2g} → {found[key][1]:.2g}" for label, key in errors.items())
        values = {key: dict(zip(("native", "fused"), both, strict=True)) for key, both in found.items()}
        yield Condition(name, verdict, figures, rule, values)

    name = "whole model's gradient"
    whole, native = fixed.model_gradient, fixed.paths.native
    rounding = max(native.hidden_grad_error, native.weight_grad_error or 0, whole.native_to_native)
    limit = _MODEL_GRADIENT_FACTOR * rounding + allowances[name]
    measured = 0 < whole.norm < math.inf and math.isfinite(limit + whole.native_to_native)
    verdict = holds(whole.fused_to_native <= limit) if measured else INCONCLUSIVE
    figures = f"fused is {whole.fused_to_native:.2g} from native, of {limit:.2g} allowed; norm {number(whole.norm)}"
    rule = (
        f"on the fixed samples: not zero, and a relative distance of at most {_MODEL_GRADIENT_FACTOR} × native's own "
        f"gradient error or repeat error + {allowances[name]:g}"
    )
    yield Condition(name, verdict, figures, rule, vars(whole) | {"limit": limit})


def _training(steps: Steps, fixed: _FixedSamples, alpha: float) -> Iterator[Condition]:
    """Compares the two runs' training metrics.

    Their few samples cannot show that nothing is worse, so they count only where they show that something is.
    """
    level = f"{100 * (1 - alpha):.4g}% interval"
    baseline, candidate = steps.judged(metric.REWARD)
    interval = correlated_mean(candidate - baseline, alpha)
    figures = f"{means(metric.REWARD, baseline, candidate)}, {change(interval, False)}"
    rule = f"not significantly worse: the {level} of the difference reaches 0"
    yield Condition("reward", holds(interval.high >= 0), figures, rule, {"difference": interval})

    # An engine rounds its logits as the native path does, so exact log-probs may be that much further from it.
    margin = max(_LEAST_GAP_MARGIN, fixed.paths.native.logprob_error_mean)
    baseline, candidate = steps.judged(metric.GAP)
    interval = correlated_mean(candidate - baseline, alpha)
    figures = f"{means(metric.GAP, baseline, candidate)}, {change(interval, False)}"
    rule = f"not significantly worse: the {level} of the difference reaches down to {margin:.2g}"
    values = {"difference": interval, "margin": margin}
    yield Condition("log-prob gap to the engine", holds(interval.low <= margin), figures, rule, values)

    graded = [int(np.count_nonzero(norms)) for norms in steps.judged(metric.GRAD_NORM)]
    figures = f"{graded[0]} → {graded[1]} of {len(baseline)} steps had a gradient"
    for name, label in {metric.LOGPROB_S: "log-prob time", metric.PEAK_VRAM: "mean peak VRAM"}.items():
        baseline, candidate = steps.judged(name)
        if baseline.mean() > 0:
            interval = correlated_mean(candidate - baseline).over(baseline.mean())
            figures += f"; {label} {means(name, baseline, candidate)}, {change(interval, True)}"
    yield Condition("in training", NOTE, figures, "each arm had its own samples, so this decides nothing")


def time_change(native: Sequence[float], fused: Sequence[float]) -> Interval:
    """Estimates the fused path's relative change in time from interleaved timings."""
    return Interval(*np.expm1(drifting_mean(np.log(fused) - np.log(native), trim=TRIMMED_TIMINGS)).tolist())


def _gain(fixed: _FixedSamples, min_gain: float) -> Condition:
    native, fused = fixed.paths.native, fixed.paths.fused
    name = "log-prob time or peak VRAM"
    rule = f"on the fixed samples, one is over {100 * min_gain:g}% lower; for the time, its whole 95% interval"
    timings = [*native.seconds, *fused.seconds]
    peaks = [peak for peak in (native.peak_bytes, fused.peak_bytes) if peak is not None]
    if len(native.seconds) != len(fused.seconds) or len(fused.seconds) < 8 or len(peaks) == 1:
        return Condition(name, INCONCLUSIVE, "a timing or a peak is missing", rule)
    if not all(0 < value < math.inf for value in timings + peaks):
        return Condition(name, INCONCLUSIVE, "a timing or a peak is no positive number", rule)

    before, after = float(np.median(native.seconds)), float(np.median(fused.seconds))
    time = time_change(native.seconds, fused.seconds)
    verdicts = {"time": below(time, -min_gain), "memory": FAIL}
    figures = f"time {amount('_s', before)} → {amount('_s', after)}, {change(time, True)}"
    values: dict[str, Any] = {"seconds": {"native": before, "fused": after}, "time_change": time}
    if peaks:  # the allocator's count repeats exactly, so it needs no interval
        memory = peaks[1] / peaks[0] - 1
        verdicts["memory"] = holds(memory < -min_gain)
        figures += f"; VRAM {amount('_bytes', peaks[0])} → {amount('_bytes', peaks[1])}, {memory:+.1%}"
        values |= {"peak_bytes": {"native": peaks[0], "fused": peaks[1]}, "memory_change": memory}
    else:
        figures += "; no VRAM on a CPU"
    gains = [label for key, label in (("time", "the time"), ("memory", "VRAM")) if verdicts[key] == PASS]
    gain = ("neither is clearly lower", f"only {''.join(gains)} is clearly lower", "both are clearly lower")[len(gains)]
    figures = f"{gain} on the fixed samples: {figures}; {fixed.response_tokens:,} response tokens"
    return Condition(name, any_of(verdicts.values()), figures, rule, values | {"verdicts": verdicts})
