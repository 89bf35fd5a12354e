"""The client of a job's vLLM server: token ids in and out, and weights through the shared bucket."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import aiohttp
import torch

from rollcall_runner.errors import JobError
from rollcall_runner.hf_weights import HfWeights
from rollcall_runner.rollout.engine import Completion, NamedTensors, Sampling
from rollcall_runner.rollout.vllm_server import VllmServer
from rollcall_runner.rollout.weight_audit import complete_weights
from rollcall_runner.rollout.weight_bucket import WeightBucket

_BUCKET_BYTES = 512 * 2**20
_IN_FLIGHT = 512  # each takes a file descriptor, of often only 1,024
_TIME_TO_DIE_S = 15  # a request fails a moment before the server that failed it exits
_FINAL_ONLY = 2  # vLLM's RequestOutputKind: build one reply, not one after each token


class VllmEngine:
    def __init__(self, server: VllmServer, sampling: Sampling, model: Path, device: torch.device) -> None:
        self._server = server
        self._sampling = sampling
        self._device = device
        self._shapes = HfWeights(model).shapes
        self._bucket: WeightBucket | None = None

    def generate(self, prompts: list[list[int]], version: int) -> list[list[Completion]]:
        count = self._sampling.samples_per_prompt
        bodies = [self._request(prompt, version) for prompt in prompts for _ in range(count)]
        completions = [parse_completion(reply) for reply in self._post("/inference/v1/generate", bodies)]
        return [completions[start : start + count] for start in range(0, len(completions), count)]

    def load_weights(self, weights: NamedTensors) -> None:
        self._bucket = self._bucket or self._share_bucket()
        for layout in self._bucket.fillings(complete_weights(weights, self._shapes)):
            self._call_worker("rollcall_load_bucket", layout)
        self._call_worker("rollcall_finish_loading")

    def _request(self, prompt: list[int], version: int) -> dict[str, Any]:
        sampling = self._sampling
        return {
            "token_ids": prompt,
            # Prefixes cached under older weights can never match, whether or not a reset would have worked.
            "cache_salt": f"weights-{version}",
            "sampling_params": {
                "max_tokens": sampling.max_response_len,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k,
                "stop_token_ids": sampling.stop_token_ids,
                "logprobs": 0,
                "detokenize": False,
                "output_kind": _FINAL_ONLY,
            },
        }

    def _share_bucket(self) -> WeightBucket:
        sizes = [math.prod(shape) * torch.float32.itemsize for shape in self._shapes.values()]
        size = max(max(sizes), min(sum(sizes), _BUCKET_BYTES))
        bucket = WeightBucket.create(size, self._device, self._server.private_folder)
        self._call_worker("rollcall_open_bucket", bucket.handle())
        return bucket

    def _call_worker(self, method: str, *arguments: object) -> None:
        self._post("/collective_rpc", [{"method": method, "args": [json.dumps(value) for value in arguments]}])

    def _post(self, route: str, bodies: Iterable[dict[str, Any]]) -> list[Any]:
        process = self._server.process
        try:
            return asyncio.run(self._post_all(route, bodies))
        except (aiohttp.ClientError, OSError) as error:
            process.check(wait_s=_TIME_TO_DIE_S)
            raise JobError(f"vLLM failed {route}: {error}. {process.log_excerpt()}") from error

    async def _post_all(self, route: str, bodies: Iterable[dict[str, Any]]) -> list[Any]:
        connector = aiohttp.UnixConnector(str(self._server.socket), limit=_IN_FLIGHT)
        async with aiohttp.ClientSession(
            "http://vllm", connector=connector, timeout=aiohttp.ClientTimeout()
        ) as session:

            async def post(body: dict[str, Any]) -> Any:
                async with session.post(route, json=body) as response:
                    if not response.ok:
                        raise aiohttp.ClientError(f"HTTP {response.status} {(await response.text())[:500]}")
                    return await response.json(content_type=None)

            return await asyncio.gather(*map(post, bodies))


def parse_completion(reply: dict[str, Any]) -> Completion:
    """Refuse, never pad or trim, a reply that cannot be trained on as it is."""
    choice = reply["choices"][0]
    ids = choice.get("token_ids") or []
    logprobs = [entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content") or []]
    if choice["finish_reason"] not in ("stop", "length"):
        raise JobError(f"vLLM ended a completion with `{choice['finish_reason']}`. See logs/vllm.log.")
    if not ids or len(ids) != len(logprobs):
        raise JobError(f"vLLM sent {len(ids)} token ids with {len(logprobs)} log-probs. See logs/vllm.log.")
    if not all(type(logprob) in (int, float) and math.isfinite(logprob) for logprob in logprobs):
        raise JobError("vLLM sent a log-prob that is no finite number, so its weights or precision are broken.")
    return Completion(ids, logprobs, truncated=choice["finish_reason"] == "length")
