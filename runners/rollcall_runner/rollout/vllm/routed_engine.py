"""Drives vLLM engines behind a router. One rank sends all requests; weights go to each engine directly."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager

from rollcall_runner.rollout.client import Client, RequestFailed
from rollcall_runner.rollout.engine import Connection, NamedTensors
from rollcall_runner.rollout.router import Router
from rollcall_runner.rollout.vllm.dialect import SmgDialect, VllmDialect
from rollcall_runner.rollout.vllm.engine import VllmEngine
from rollcall_runner.runtime.errors import ChildDied, JobError
from rollcall_runner.runtime.failures import Failure

log = logging.getLogger(__name__)


class RoutedEngine(VllmEngine):
    """Survives the death of any engine but the last, since the router sends its requests to the others."""

    router: Router | None = None
    _may_die = False
    _death: str | None = None
    _told: Sequence[str | None] = ()

    def route_through(self, router: Router | None) -> None:
        """Sends later requests through the router, which only the first rank has."""
        self.router, self.drives = router, router is not None
        self._may_die = self._team.size > self.ranks
        if self._server and self._may_die:
            self._server.process.stop_watching()

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        assert self.router
        dialect = SmgDialect() if self.router.program == "smg" else VllmDialect()
        return Client(self.router.url, dialect, check=self.router.process.check)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        assert self._server
        try:
            yield
        except RequestFailed as error:
            raise JobError(f"behind the router, {error} {self._server.process.log_excerpt()}") from error

    def load_weights(self, weights: NamedTensors) -> None:
        super().load_weights(weights)
        deaths = self._team.gather(self._death)[:: self.ranks]
        if all(deaths):
            self._team.failures.report(Failure(f"no engine is left. {deaths[0]}"))
            return
        for death in deaths:
            if death and death not in self._told and self.router:
                # With `rollout-gpus` this is not the first rank, and the other ranks log only errors.
                log.error("The job goes on without an engine. %s", death)
        self._told = deaths

    def _send(self, route: str, body: dict[str, object]) -> None:
        assert self._server
        if self._death:
            return
        try:
            super()._send(route, body)
        except ChildDied as death:
            if not self._may_die or self._server.process.is_running:  # if the server runs, the router has died
                raise
            self._death = f"At {self._server.url}, {death}"
            self._server.process.stop()  # its workers may still hold their GPUs
            self._server.process.wait_until_gone()
