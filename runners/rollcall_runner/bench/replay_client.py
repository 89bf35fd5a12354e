"""Sends sessions turn by turn, and times each reply. Nothing is sent twice: a failure is an outcome."""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from rollcall_runner.rollout.router import SESSION_HEADER
from rollcall_runner.runtime.event_loop import ended_by_deaths
from rollcall_runner.runtime.private_network import tcp_socket

_SILENCE_S = 600


@dataclass(frozen=True)
class Request:
    url: str
    session: str
    body: dict[str, Any]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps([self.session, self.body], sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Reply:
    error: str | None = None
    text: str = ""
    worker: str | None = None
    latency_s: float | None = None
    first_token_s: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    truncated: bool = False


def completion_body(model: str, prompt: str, max_tokens: int, stop_ids: list[int], stop: str | None) -> dict[str, Any]:
    """Builds a streaming completion request. The prompt goes as text, in which `cache_aware` matches prefixes."""
    return {
        "model": model,
        "prompt": prompt,
        "add_special_tokens": False,  # the chat template has written them
        "skip_special_tokens": False,  # the reward needs tags such as </think>; vLLM still drops the stop token
        "spaces_between_special_tokens": False,
        **({"stop_token_ids": stop_ids} if stop_ids else {}),
        **({"stop": [stop]} if stop else {}),
        "max_tokens": max_tokens,
        "temperature": 0.0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def send_sessions(sessions: Sequence[Sequence[Request]], conc: int) -> list[list[Reply]]:
    return asyncio.run(ended_by_deaths(_send_sessions(sessions, conc)))


async def _send_sessions(sessions: Sequence[Sequence[Request]], conc: int) -> list[list[Reply]]:
    replies: list[list[Reply]] = [[] for _ in sessions]
    waiting: Iterator[int] = iter(range(len(sessions)))
    # An idle connection is dropped before the servers would drop it, which could fail a request that raced with that.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2, socket_factory=tcp_socket)
    timeout = aiohttp.ClientTimeout(sock_read=_SILENCE_S)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:

        async def user() -> None:
            for number in waiting:
                replies[number] = [await _send(http, request) for request in sessions[number]]

        await asyncio.gather(*(user() for _ in range(min(conc, len(sessions)))))
    return replies


async def _send(http: aiohttp.ClientSession, request: Request) -> Reply:
    start, headers = time.perf_counter(), {SESSION_HEADER: request.session}
    events: list[tuple[float, bytes]] = []
    try:
        async with http.post(f"{request.url}/v1/completions", json=request.body, headers=headers) as response:
            if not response.ok:
                return Reply(f"HTTP {response.status}: {(await response.text(errors='replace'))[:300]}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    events.append((time.perf_counter() - start, line.removeprefix(b"data: ")))
        return _reply([(seconds, json.loads(data)) for seconds, data in events])
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError, LookupError, TypeError) as error:
        return Reply(f"{type(error).__name__}: {error}")


def _reply(events: list[tuple[float, dict[str, Any]]]) -> Reply:
    if failure := next((event["error"] for _, event in events if "error" in event), None):
        return Reply(f"the engine failed: {json.dumps(failure)[:300]}")
    pieces = [(seconds, event["choices"][0]) for seconds, event in events if event.get("choices")]
    ending = pieces[-1][1].get("finish_reason") if pieces else None
    if ending not in ("stop", "length") or not (usage := events[-1][1].get("usage")):
        return Reply(f"the reply broke off ({ending or 'without a reason'})")
    return Reply(
        text="".join(choice["text"] for _, choice in pieces),
        worker=events[-1][1].get("system_fingerprint"),
        latency_s=pieces[-1][0],
        first_token_s=pieces[0][0],
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        output_tokens=usage["completion_tokens"],
        truncated=ending == "length",
    )
