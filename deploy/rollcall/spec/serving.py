"""What a job that serves requests leaves in its run folder: requests.jsonl and serving.jsonl, a record a line.

Standard library only, because this file is imported inside the image too.
"""

from __future__ import annotations

from dataclasses import dataclass

SERVING_VERSION = 1


@dataclass(frozen=True)
class RequestRecord:
    """One request, in the order of sending. Two arms' records pair up by `prompt` and `repeat`."""

    prompt: str  # the same in every arm, such as "session 7, turn 2"
    repeat: int = 0
    input_sha256: str | None = None  # arms whose inputs differ are refused
    error: str | None = None  # a request that failed has no other outcome
    score: float | None = None  # 1 for a right answer and 0 for a wrong one, or any reward
    latency_s: float | None = None
    first_token_s: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    worker: str | None = None  # the engine that answered
    version: int = SERVING_VERSION


@dataclass(frozen=True)
class ServingSummary:
    """One concurrency of a serving sweep."""

    concurrency: int
    output_tokens_per_s: float  # of all GPUs together
    user_tokens_per_s: float  # the median request's, after its first token
    version: int = SERVING_VERSION
