"""Drives a job's Dynamo deployment from each rank. Each engine's leader runs a worker, and the first the frontend."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from pathlib import Path

import torch

from rollcall.spec.settings import RlSettings
from rollcall_runner.models.files import engine_flags
from rollcall_runner.models.hf_weights import HfWeights
from rollcall_runner.rollout.client import Client, RequestFailed
from rollcall_runner.rollout.dynamo.dialect import DynamoDialect
from rollcall_runner.rollout.dynamo.numbered_tokens import with_numbered_tokens
from rollcall_runner.rollout.dynamo.servers import Frontend, Worker
from rollcall_runner.rollout.engine import Connection, Engine, NamedTensors
from rollcall_runner.rollout.start import Folders, Serving, estimate_memory
from rollcall_runner.rollout.vllm.options import rollout_arguments, sequence_arguments
from rollcall_runner.rollout.weight_audit import complete_weights
from rollcall_runner.rollout.weight_bucket import WeightBucket, bucket_bytes
from rollcall_runner.runtime.compile_cache import lasting_path
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.runtime.team import Team


def start_dynamo(
    team: Team, settings: RlSettings, dtype: torch.dtype, folders: Folders, cleanup: ExitStack, serving: Serving
) -> Engine | None:
    return DynamoEngine(team.side, settings, dtype, folders, cleanup, serving) if team.generates else None


class DynamoEngine:
    def __init__(
        self,
        hosts: Team,
        settings: RlSettings,
        dtype: torch.dtype,
        folders: Folders,
        cleanup: ExitStack,
        serving: Serving,
    ) -> None:
        model, logs, private = folders.model, folders.logs, folders.private
        prefill_engines = settings.rollout.prefill_engines or 0
        self.ranks, self.drives = settings.rollout_tp, hosts.is_first
        self._hosts, self._frontend, self._worker = hosts, None, None
        self._has_failed = False
        served = hosts.on_first(lambda: lasting_path(with_numbered_tokens(model, private / "dynamo-model"), private))
        if hosts.is_first:
            self._frontend = Frontend(private, logs / "dynamo-frontend.log", cleanup)
        if hosts.rank % self.ranks == 0:
            number, device = hosts.rank // self.ranks, hosts.device
            role = "prefill" if number < prefill_engines else "decode" if prefill_engines else "agg"
            gpus = range(device.index, device.index + self.ranks) if device.type == "cuda" else range(0)
            arguments, log_file = rollout_arguments(settings, dtype, number), logs / f"vllm-{number}.log"
            arguments = sequence_arguments(estimate_memory(hosts, settings, dtype, model)) + arguments
            arguments = ["--tokenizer", str(model), *engine_flags(model), *arguments]
            self._worker = Worker(served, arguments, serving.variables, role, gpus, private, log_file, cleanup)
        self.address: Path | str | None = self._worker.url if self._worker else None
        workers = [str(url) for url in hosts.gather(self.address) if url]
        if self._frontend:
            self._frontend.wait_for(workers)
        self._shapes = HfWeights(model).shapes
        size = bucket_bytes(self._shapes.values(), dtype)
        self._bucket = WeightBucket.create(size, hosts.device, private / f"weights-{hosts.rank}")
        handles = hosts.gather(self._bucket.handle())[hosts.rank : hosts.rank + self.ranks]
        self._call_workers("rollcall_open_bucket", handles=json.dumps(handles), allow_unpaused=True)

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        assert self._frontend
        return Client(self._frontend.url, DynamoDialect(), check=self._frontend.process.check)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        assert self._frontend
        try:
            yield
        except RequestFailed as error:
            raise JobError(f"{error} {self._frontend.process.log_excerpt()}") from error

    def load_weights(self, weights: NamedTensors) -> None:
        self._control("pause_generation", mode="keep")
        for layout in self._bucket.buckets_of(complete_weights(weights, self._shapes)):
            self._call_workers("rollcall_load_bucket", layout=json.dumps(layout))
        self._call_workers("rollcall_finish_loading")
        self._control("resume_generation")

    def _call_workers(self, method: str, **arguments: object) -> None:
        """Calls a method of the workers by name, so that weights can come by shared memory, as they do to vLLM.

        No cache needs a reset, since each version of the weights has its own salt.
        """
        self._control("update_weights_from_distributed", engine_rpc=method, reset_prefix_cache=False, **arguments)

    def _control(self, route: str, **body: object) -> None:
        """Calls a control route between two barriers, since it touches the memory of every rank's GPU."""
        self._hosts.barrier()
        if (worker := self._worker) and not self._has_failed:
            self._has_failed = not self._hosts.failures.succeeds(lambda: worker.control(route, body))
        self._hosts.barrier()
