"""A job's vLLM engines as each rank sees them. An engine runs on the GPUs of consecutive ranks; the first leads it."""

from __future__ import annotations

import json
from pathlib import Path

import torch

from rollcall_runner.hf_weights import HfWeights
from rollcall_runner.rollout import vllm_client
from rollcall_runner.rollout.engine import Completion, NamedTensors, Sampling, in_groups
from rollcall_runner.rollout.vllm_server import ServerOptions, VllmServer
from rollcall_runner.rollout.weight_audit import complete_weights
from rollcall_runner.rollout.weight_bucket import WeightBucket, bucket_bytes
from rollcall_runner.team import Team


class VllmEngine:
    def __init__(
        self,
        team: Team,
        server: VllmServer | None,
        options: ServerOptions,
        model: Path,
        dtype: torch.dtype,
        private_folder: Path,
    ) -> None:
        """Only a leader has a `server`, which is ready. Each rank shares a bucket with the worker on its own GPU."""
        self.ranks, self.sleeps = options.rollout_tp, options.sleeps
        self.socket = server.socket if server else None
        self._team = team
        self._server = server
        self._shapes = HfWeights(model).shapes
        size = bucket_bytes(self._shapes.values(), dtype)
        self._bucket = WeightBucket.create(size, team.device, private_folder / f"weights-{team.rank}")
        handles = team.gather(self._bucket.handle())
        self._call_workers("rollcall_open_bucket", handles[team.rank : team.rank + self.ranks])

    def generate(self, prompts: list[list[int]], sampling: Sampling, version: int) -> list[list[Completion]]:
        if not self._server:
            return []
        repeated = [prompt for prompt in prompts for _ in range(sampling.samples_per_prompt)]
        return in_groups(vllm_client.generate(self._server, repeated, sampling, version), sampling)

    def load_weights(self, weights: NamedTensors) -> None:
        for layout in self._bucket.fillings(complete_weights(weights, self._shapes)):
            self._call_workers("rollcall_load_bucket", layout)
        self._call_workers("rollcall_finish_loading")

    def sleep(self) -> None:
        """It drops its weights too, since new ones come before it next generates."""
        self._control("/sleep?level=2", {})

    def wake(self, part: str) -> None:
        self._control(f"/wake_up?tags={part}", {})

    def _call_workers(self, method: str, *arguments: object) -> None:
        self._control("/collective_rpc", {"method": method, "args": [json.dumps(value) for value in arguments]})

    def _control(self, route: str, body: dict[str, object]) -> None:
        """It touches the memory of every rank's GPU, so all are ready before, and wait until it is done."""
        self._team.barrier()
        if self._server:
            vllm_client.post(self._server, route, [body])
        self._team.barrier()
