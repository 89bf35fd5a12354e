"""Drives a job's vLLM engines from each rank. An engine runs on the GPUs of consecutive ranks; the first leads it."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from pathlib import Path

import torch

from rollcall_runner.models.hf_weights import HfWeights
from rollcall_runner.rollout.client import Client, RequestFailed
from rollcall_runner.rollout.engine import Connection, NamedTensors
from rollcall_runner.rollout.vllm.dialect import VllmDialect
from rollcall_runner.rollout.vllm.server import VllmServer
from rollcall_runner.rollout.weight_audit import complete_weights
from rollcall_runner.rollout.weight_bucket import WeightBucket, bucket_bytes
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.runtime.event_loop import ended_by_deaths
from rollcall_runner.runtime.team import Team

_TIME_TO_DIE_S = 15  # a request fails a moment before the server that failed it exits


class VllmEngine:
    def __init__(
        self,
        team: Team,
        server: VllmServer | None,
        ranks: int,
        sleeps: bool,
        model: Path,
        dtype: torch.dtype,
        private_folder: Path,
    ) -> None:
        """Shares a bucket with the worker on this rank's GPU. Only a leader has a `server`, which may be starting."""
        self.ranks, self.sleeps = ranks, sleeps
        self.drives = server is not None
        self.address: Path | str | None = (server.socket or server.url) if server else None
        self._team = team
        self._server, self._has_failed = server, False
        self._shapes = HfWeights(model).shapes
        size = bucket_bytes(self._shapes.values(), dtype)
        self._bucket = WeightBucket.create(size, team.device, private_folder / f"weights-{team.rank}")
        self._unopened = team.gather(self._bucket.handle())[team.rank : team.rank + self.ranks]

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        assert self._server
        self._server.wait_until_ready()
        return _client(self._server)

    def explaining_failures(self) -> AbstractContextManager[None]:
        assert self._server
        return _explaining_failures(self._server)

    def load_weights(self, weights: NamedTensors) -> None:
        for layout in self._bucket.buckets_of(complete_weights(weights, self._shapes)):
            self._call_workers("rollcall_load_bucket", layout)
        self._call_workers("rollcall_finish_loading")

    def cut_replies(self) -> None:
        # No cache needs clearing, since each version of the weights has its own salt.
        self._control("/pause?mode=abort&clear_cache=false", {})

    def resume(self) -> None:
        self._control("/resume", {})

    def sleep(self) -> None:
        """Frees the engine's GPU memory, weights included, since new ones come before it next generates."""
        self._control("/sleep?level=2", {})

    def wake(self, part: str) -> None:
        self._control(f"/wake_up?tags={part}", {})

    def _call_workers(self, method: str, *arguments: object) -> None:
        self._control("/collective_rpc", {"method": method, "args": [json.dumps(value) for value in arguments]})

    def _control(self, route: str, body: dict[str, object]) -> None:
        """Calls a control route between two barriers, since it touches the memory of every rank's GPU."""
        if handles := self._unopened:  # opened late, so that the trainer is built while vLLM warms up
            self._unopened = []
            self._call_workers("rollcall_open_bucket", handles)
        self._team.barrier()
        if self._server and not self._has_failed:
            self._has_failed = not self._team.failures.succeeds(lambda: self._send(route, body))
            if self._has_failed:  # the trainer needs the GPUs to itself, to end its step and save
                self._server.process.stop()
                self._server.process.wait_until_gone()
        self._team.barrier()

    def _send(self, route: str, body: dict[str, object]) -> None:
        assert self._server
        self._server.wait_until_ready()
        with _explaining_failures(self._server):
            asyncio.run(ended_by_deaths(_post(self._server, route, body)))


async def _post(server: VllmServer, route: str, body: dict[str, object]) -> None:
    async with _client(server) as client:
        await client.post(route, body, {"Authorization": f"Bearer {server.token}"})


def _client(server: VllmServer) -> Client:
    return Client(server.url, VllmDialect(), socket=server.socket, check=server.process.check)


@contextmanager
def _explaining_failures(server: VllmServer) -> Iterator[None]:
    try:
        yield
    except RequestFailed as error:
        server.process.check(wait_s=_TIME_TO_DIE_S if error.may_pass else 0)
        raise JobError(f"{error} {server.process.log_excerpt()}") from error
