"""Defines what the runner tells `rollcall try` about a task."""

from __future__ import annotations

from typing import TypedDict


class Verdicts(TypedDict):
    kind: str  # right, empty, wrong, or yours
    reply: str
    score: float | None  # None after a failure
    parts: dict[str, float]
    failure: str


class Stretch(TypedDict):
    """Holds a reply of an `sft` row, or what stands between two."""

    text: str
    tokens: int
    is_learned: bool


class TriedRow(TypedDict):
    place: str
    prompt: str
    tokens: int
    replies: list[Verdicts]
    response: list[Stretch]  # empty unless the job is `sft`


class TriedSource(TypedDict):
    title: str
    count: int
    tokens: list[int]  # the fewest, the median and the most
    response_tokens: list[int]  # the same of what follows the prompt; empty unless the job is `sft`
    rewards: list[str]
    rows: list[TriedRow]
    repeats: int
    first_repeats: list[tuple[str, str]]  # each with the place of its first copy


class TriedTask(TypedDict):
    jobs: list[str]
    sources: list[TriedSource]
    notes: list[str]
    errors: list[str]
