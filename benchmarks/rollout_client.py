"""Measures the rollout client's throughput on one core, against a mock that answers at once in vLLM's format.

Run `python benchmarks/rollout_client.py`. The mock is another process, and holds its replies until all requests are in
flight. Rates are by the client's CPU time, which other work on the machine hardly changes, and by the wall clock.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import multiprocessing
import random
import resource
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

from rollcall_runner.rollout.client import IN_FLIGHT, Client, few_collections
from rollcall_runner.rollout.engine import Request, Sampling
from rollcall_runner.rollout.vllm.dialect import VllmDialect

CASES = ((IN_FLIGHT, 256), (IN_FLIGHT, 1024), (64, 4096), (64, 16384), (64, 65536))  # requests, tokens in a reply
PROMPT_TOKENS = 256
TARGET_TOKENS_PER_S = 500_000
_GIVE_UP_S = 120


def reply_of(length: int) -> bytes:
    chance = random.Random(length)
    ids = [chance.randrange(151_936) for _ in range(length)]
    entries = [{"token": f"token_id:{token}", "logprob": -chance.expovariate(1), "bytes": None} for token in ids]
    content = [entry | {"top_logprobs": [entry]} for entry in entries]
    choice = {"index": 0, "logprobs": {"content": content}, "finish_reason": "length", "token_ids": ids}
    return json.dumps({"choices": [choice]}, separators=(",", ":")).encode()


def serve(listener: socket.socket, requests: int, length: int) -> None:
    body, arrived, all_arrived = reply_of(length), 0, asyncio.Event()

    async def answer(request: web.Request) -> web.Response:
        nonlocal arrived
        await request.read()
        arrived += 1
        if arrived == requests:
            all_arrived.set()
        await all_arrived.wait()
        return web.Response(body=body)

    app = web.Application()
    app.router.add_post(VllmDialect.route, answer)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * IN_FLIGHT), hard))
    web.run_app(app, sock=listener, backlog=2048, print=None)  # the backlog is vLLM's


async def take_in(client: Client, requests: int, length: int) -> int:
    sampling, prompt = Sampling(1, length, 1.0, 1.0, 0, []), list(range(PROMPT_TOKENS))
    async with client:
        asked = asyncio.gather(*(client.generate(Request(prompt, sampling, 0, str(n))) for n in range(requests)))
        return sum(len(completion.logprobs) for completion in await asyncio.wait_for(asked, _GIVE_UP_S))


def measure(requests: int, length: int, on_tcp: bool) -> tuple[float, float, int]:
    """Returns tokens per second of CPU time and of wall time, and the number of retries."""
    with tempfile.TemporaryDirectory() as folder:
        path = None if on_tcp else Path(folder, "mock.sock")
        address, family = (str(path), socket.AF_UNIX) if path else (("127.0.0.1", 0), socket.AF_INET)
        with socket.create_server(address, family=family, backlog=2048) as listener:
            url = "http://mock" if path else f"http://127.0.0.1:{listener.getsockname()[1]}"
            mock = multiprocessing.get_context("fork").Process(target=serve, args=(listener, requests, length))
            mock.start()
        try:
            client, cpu, wall = Client(url, VllmDialect(), socket=path), time.process_time(), time.perf_counter()
            with few_collections():
                tokens = asyncio.run(take_in(client, requests, length))
            return tokens / (time.process_time() - cpu), tokens / (time.perf_counter() - wall), client.retries
        finally:
            mock.kill()
            mock.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, slowest = parser.parse_args().repeats, float("inf")
    print("| transport | in flight | tokens a reply | tokens a CPU second | tokens a wall second | retries |")
    print("|---|---|---|---|---|---|")
    for on_tcp, (requests, length) in [*((False, case) for case in CASES), (True, CASES[1])]:
        by_cpu, by_wall, retries = zip(*(measure(requests, length, on_tcp) for _ in range(repeats)), strict=True)
        rates = f"{statistics.median(by_cpu):,.0f} | {statistics.median(by_wall):,.0f}"
        print(f"| {'TCP' if on_tcp else 'socket'} | {requests:,} | {length:,} | {rates} | {max(retries)} |", flush=True)
        slowest = min(slowest, statistics.median(by_cpu))
    return 0 if slowest >= TARGET_TOKENS_PER_S else 1


if __name__ == "__main__":
    sys.exit(main())
