"""The real vllm-router in front of mock workers. tests/e2e/ has it in front of a real vLLM."""

import asyncio
import socket
import urllib.request

import pytest
from tests.support.mock_vllm import MockVllm, reply

from rollcall_runner.rollout.client import Client
from rollcall_runner.rollout.engine import Request, Sampling
from rollcall_runner.rollout.router import Router
from rollcall_runner.rollout.vllm.dialect import VllmDialect
from rollcall_runner.runtime.errors import ChildDied
from rollcall_runner.runtime.ports import reserved_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


@pytest.fixture
def workers():
    with MockVllm() as first, MockVllm() as second:
        yield first, second


def each_arrives_once(router, count):
    async def run():
        async with Client(router.url, VllmDialect()) as client:
            requests = [Request([n], Sampling(1, 4, 1.0, 1.0, 0, []), 0, f"session-{n}") for n in range(count)]
            return await asyncio.gather(*map(client.generate, requests))

    assert [completion.ids for completion in asyncio.run(run())] == [[n] for n in range(count)]


def test_a_session_keeps_its_worker_and_nothing_outlives_the_router(tmp_path, workers):
    with Router([f"{workers[0].url}/v1/", f"{workers[1].url}/"], "consistent_hash", tmp_path / "log") as router:
        for _ in range(3):
            each_arrives_once(router, 40)
        assert b"vllm_router_" in urllib.request.urlopen(router.metrics_url).read()
    first, second = ({session for session, _ in worker.asked} for worker in workers)
    assert first and second and not first & second
    with pytest.raises(ChildDied):
        router.process.check()


def test_a_worker_that_drops_connections_serves_again_and_one_that_dies_costs_no_sample(tmp_path, workers):
    flaky, steady = workers
    echo = flaky.answer
    with Router([flaky.url, steady.url], "consistent_hash", tmp_path / "log") as router:
        flaky.answer = lambda body: None if len(flaky.asked) <= 12 else echo(body)  # enough to trip the breaker
        for _ in range(200):
            each_arrives_once(router, 40)
            if len(flaky.asked) > 60:
                break
            router.process.check(wait_s=0.1)
        assert len(flaky.asked) > 60

        async def die_holding_it(body):
            asyncio.get_running_loop().run_in_executor(None, flaky.die)
            await asyncio.sleep(60)
            return reply([99])

        flaky.answer = die_holding_it
        steady.asked.clear()
        each_arrives_once(router, 40)
        assert sorted(body["token_ids"] for _, body in steady.asked) == [[n] for n in range(40)]


def test_a_router_that_cannot_start_shows_why(tmp_path, workers):
    router = Router([workers[0].url], "random", tmp_path / "log", extra_args=["--no-such-flag"])
    with pytest.raises(ChildDied, match="unrecognized arguments: --no-such-flag"), router:
        pass


def test_a_reserved_port_is_not_free():
    with reserved_port() as port, socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
