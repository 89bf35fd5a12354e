"""Defines the records of a serving job's requests.jsonl and serving.jsonl, and InferenceX's names and places.

Standard library only, because this file is imported inside the image too.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

SERVING_VERSION = 1
RESULTS = "benchmark"  # of the run folder
SCRIPTS = "benchmarks/single_node"
AIPERF = "utils/aiperf"  # a git submodule, with the client of `agentic-coding`
WORKSPACE = "/workspace"
_INSTALLED_IN_WORKSPACE = re.compile(r"deepseek-v4-(blackwell|bw-ultra|b300|hopper)|sglang-b300")


def workspace_in(image: str) -> str:
    """Returns where InferenceX's launchers mount the checkout: /workspace, unless the image has SGLang itself there."""
    return "/ix" if _INSTALLED_IN_WORKSPACE.search(image) else WORKSPACE


def script_names(kind: str, prefix: str, precision: str, machine: str, framework: str, decoding: str) -> list[str]:
    """Returns the paths that InferenceX's launchers try, in their order. `machine` begins with its hardware."""
    hardware = re.split("[-_]", machine.removeprefix("cluster:"))[0]
    folder = "agentic" if kind == "agentic-coding" else "fixed_seq_len"
    stem, ending = f"{SCRIPTS}/{folder}/{prefix}_{precision}_{hardware}", "_mtp.sh" if decoding == "mtp" else ".sh"
    return [f"{stem}_{framework}{ending}", *([] if framework == "trt" else [stem + ending])]


@dataclass(frozen=True)
class RequestRecord:
    """Records one request, in the order of sending. Two arms' records pair up by `prompt` and `repeat`."""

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
    """Summarizes one concurrency of a serving sweep."""

    concurrency: int
    output_tokens_per_s: float  # of all GPUs together
    user_tokens_per_s: float  # the median request's, after its first token
    version: int = SERVING_VERSION
