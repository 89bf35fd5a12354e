"""HTTP to one vLLM server, and its replies as completions."""

from __future__ import annotations

import asyncio
import base64
import io
import math
from collections.abc import Iterable
from typing import Any

import aiohttp
import numpy
import torch

from rollcall_runner.errors import JobError
from rollcall_runner.rollout.engine import Completion, Sampling
from rollcall_runner.rollout.vllm_server import VllmServer

_IN_FLIGHT = 512  # each takes a file descriptor, of often only 1,024
_TIME_TO_DIE_S = 15  # a request fails a moment before the server that failed it exits
_FINAL_ONLY = 2  # vLLM's RequestOutputKind: build one reply, not one after each token


def generate(server: VllmServer, prompts: list[list[int]], sampling: Sampling, version: int) -> list[Completion]:
    """One completion for each prompt."""
    parameters = {
        "max_tokens": sampling.max_response_len,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "stop_token_ids": sampling.stop_token_ids,
        "logprobs": 0,
        "detokenize": False,
        "output_kind": _FINAL_ONLY,
    }
    # Prefixes cached under older weights can never match the salt, whether or not a reset would have worked.
    bodies = ({"token_ids": ids, "cache_salt": f"weights-{version}", "sampling_params": parameters} for ids in prompts)
    replies = post(server, "/inference/v1/generate", bodies)
    return [parse_completion(reply, len(prompt)) for reply, prompt in zip(replies, prompts, strict=True)]


def post(server: VllmServer, route: str, bodies: Iterable[dict[str, Any]]) -> list[Any]:
    try:
        return asyncio.run(_post_all(server, route, bodies))
    except (aiohttp.ClientError, OSError) as error:
        server.process.check(wait_s=_TIME_TO_DIE_S)
        raise JobError(f"vLLM failed {route}: {error}. {server.process.log_excerpt()}") from error


async def _post_all(server: VllmServer, route: str, bodies: Iterable[dict[str, Any]]) -> list[Any]:
    connector = aiohttp.UnixConnector(str(server.socket), limit=_IN_FLIGHT)
    async with aiohttp.ClientSession("http://vllm", connector=connector, timeout=aiohttp.ClientTimeout()) as session:

        async def send(body: dict[str, Any]) -> Any:
            async with session.post(route, json=body) as response:
                if not response.ok:
                    raise aiohttp.ClientError(f"HTTP {response.status} {(await response.text())[:500]}")
                return await response.json(content_type=None)

        return await asyncio.gather(*map(send, bodies))


def parse_completion(reply: dict[str, Any], prompt_len: int) -> Completion:
    """Refuse, never pad or trim, a reply that cannot be trained on as it is."""
    choice = reply["choices"][0]
    ids = choice.get("token_ids") or []
    logprobs = [entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content") or []]
    if choice["finish_reason"] not in ("stop", "length"):
        raise JobError(f"vLLM ended a completion with `{choice['finish_reason']}`. See its log.")
    if not ids or len(ids) != len(logprobs):
        raise JobError(f"vLLM sent {len(ids)} token ids with {len(logprobs)} log-probs. See its log.")
    if not all(type(logprob) in (int, float) and math.isfinite(logprob) for logprob in logprobs):
        raise JobError("vLLM sent a log-prob that is no finite number, so its weights or precision are broken.")
    routes = _routes(choice["routed_experts"], prompt_len + len(ids) - 1) if choice.get("routed_experts") else None
    return Completion(ids, logprobs, truncated=choice["finish_reason"] == "length", routes=routes)


def _routes(encoded: str, tokens: int) -> torch.Tensor:
    routes = numpy.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    if len(routes) != tokens:
        raise JobError(f"vLLM sent the experts of {len(routes)} tokens where it consumed {tokens}. See its log.")
    if routes.min() < 0 or (numpy.diff(numpy.sort(routes)) == 0).any():
        raise JobError("vLLM sent a token's experts with one missing or repeated. Drop `routing-replay`.")
    return torch.from_numpy(routes if routes.dtype == numpy.uint8 else routes.astype(numpy.int16))
