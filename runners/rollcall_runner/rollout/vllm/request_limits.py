"""Lifts vLLM's limits on a request's stop strings, stop tokens and bad words, as far as a job needs."""

from __future__ import annotations

from collections.abc import Sequence

from rollcall.spec.releases import Release
from rollcall_runner.rollout.engine import Sampling

_WORDS, _WORD_TOKENS = "VLLM_MAX_NUM_BAD_WORDS", "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS"
DEFAULTS = {"VLLM_MAX_STOP_STRINGS": 4, "VLLM_MAX_STOP_TOKEN_IDS": 128, _WORDS: 128, _WORD_TOKENS: 1024}


def limit_variables(release: Release, samplings: Sequence[Sampling]) -> dict[str, str]:
    """Leaves a default that suffices, since a limit sizes buffers on the GPU and is part of the compile cache's key."""
    largest = map(max, zip(*map(_sizes, samplings), strict=True))
    lifted = {name: str(size) for name, size in zip(DEFAULTS, largest, strict=True) if size > DEFAULTS[name]}
    if not release.has_fixed_word_limits:
        return lifted
    return {"VLLM_USE_V2_MODEL_RUNNER": "0"} if lifted.keys() & {_WORDS, _WORD_TOKENS} else {}


def _sizes(sampling: Sampling) -> tuple[int, ...]:
    words = sampling.bad_words_token_ids
    return len(sampling.stop), len(sampling.stop_token_ids), len(words), sum(map(len, words))
