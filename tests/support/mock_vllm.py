"""A stand-in for vLLM's token route on loopback, in a thread. A test scripts its faults and reads what it was asked."""

import asyncio
import contextlib
import json
import socket
import threading

import psutil
from aiohttp import web


def reply(ids, logprobs=None, finish_reason="stop", **more):
    content = [{"logprob": logprob} for logprob in ([-1.0] * len(ids) if logprobs is None else logprobs)]
    choice = {"token_ids": ids, "logprobs": {"content": content}, "finish_reason": finish_reason}
    return {"choices": [choice | more]}


class MockVllm:
    """`answer(body)` gives a reply, a status, or None to drop the connection. By default it echoes the prompt."""

    def __init__(self, answer=lambda body: reply(body["token_ids"])):
        self.answer = answer
        self.asked = []  # (session, body)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        self.die()
        asyncio.run_coroutine_threadsafe(_end_other_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def die(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        # asyncio leaves open a connection that it accepts while closing. A process that dies leaves none.
        for connection in psutil.Process().net_connections("tcp4"):
            if connection.laddr.port == self._port:
                with (
                    contextlib.suppress(OSError),
                    socket.fromfd(connection.fd, socket.AF_INET, connection.type) as left,
                ):
                    if left.getsockname()[1] == self._port:  # the descriptor may be another's by now
                        left.shutdown(socket.SHUT_RDWR)

    async def _start(self):
        app = web.Application()
        app.add_routes([web.get("/health", self._health), web.post("/inference/v1/generate", self._generate)])
        self._runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self._port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self._port}"

    async def _health(self, request):
        return web.Response()

    async def _generate(self, request):
        body = await request.json()
        self.asked.append((request.headers.get("X-Session-ID"), body))
        answer = self.answer(body)
        answer = await answer if asyncio.iscoroutine(answer) else answer
        if answer is None:
            request.transport.abort()
        return web.Response(status=answer) if isinstance(answer, int) else web.Response(text=json.dumps(answer))


async def _end_other_tasks():
    """A handler that outlived its loop would be reported in the log of whichever test collects it."""
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others)
