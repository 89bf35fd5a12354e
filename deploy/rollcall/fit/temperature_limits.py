"""Refuses a temperature that vLLM would reject or change. Each refusal is a setting, a cause and a fix."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.spec.settings import RlKey, RlSettings

LOWEST, HIGHEST = 0.01, 2


def temperature_refusals(settings: RlSettings) -> Iterator[tuple[RlKey, str, str]]:
    if settings.rollout.engine != "vllm":
        return
    temperatures: dict[RlKey, float] = {
        "temperature": settings.temperature,
        "eval.temperature": settings.eval.temperature,
        "eval.sets": max((own.temperature or 0 for own in (settings.eval.sets or {}).values()), default=0),
    }
    for name, value in temperatures.items():
        if value > HIGHEST:
            yield name, f"vLLM takes no temperature above {HIGHEST}.", "Lower it."
    if settings.steps != 0 and settings.temperature < LOWEST:
        cause = f"vLLM would sample at {LOWEST}, while the trainer scales its logits by {settings.temperature:g}."
        yield "temperature", cause, f"Raise it to at least {LOWEST}."
