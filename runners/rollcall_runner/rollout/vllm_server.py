"""One `vllm serve` process. Its control routes have no authentication, so it listens on a private Unix socket."""

from __future__ import annotations

import logging
import os
import re
import shlex
import socket
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import rollcall.spec
import rollcall_runner
from rollcall.spec import UserError
from rollcall_runner.errors import ChildDied, JobError
from rollcall_runner.rollout.child_process import ChildProcess
from rollcall_runner.team import Team

log = logging.getLogger(__name__)
_START_LIMIT_S = 1800
_STARTS = 3
_PORT_TAKEN = re.compile("EADDRINUSE|address already in use", re.IGNORECASE)


@dataclass(frozen=True)
class ServerOptions:
    gpu_memory_utilization: float
    enforce_eager: bool
    extra_args: list[str]
    max_prompt_len: int
    max_response_len: int
    seed: int
    rollout_tp: int
    routing_replay: bool
    sleeps: bool


class VllmServer:
    def __init__(
        self, model: Path, options: ServerOptions, team: Team, dtype: torch.dtype, private_folder: Path, logs: Path
    ) -> None:
        """It takes the GPUs of this rank and those that follow."""
        number = team.rank // options.rollout_tp
        self.socket = private_folder / f"vllm-{number}.sock"
        self._argv = serve_command(model, replace(options, seed=options.seed * 1000 + number), dtype, self.socket)
        self._environment = _environment(team.device, options.rollout_tp, private_folder)
        self._log_file = logs / (f"vllm-{number}.log" if number else "vllm.log")

    def __enter__(self) -> VllmServer:
        """Returns once it is ready. vLLM picks a free port for its workers, which another engine may take first."""
        for tries_left in reversed(range(_STARTS)):
            self._start()
            try:
                self._wait_until_ready()
            except BaseException as error:
                self.process.stop()
                if not (tries_left and isinstance(error, ChildDied) and _PORT_TAKEN.search(str(error))):
                    raise
                self.socket.unlink(missing_ok=True)
            else:
                break
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop()

    def _start(self) -> None:
        log.info("Starting %s", shlex.join(self._argv))
        try:
            self.process = ChildProcess("vLLM", self._argv, self._environment, self._log_file)
        except OSError as error:
            raise UserError(f"cannot start {self._argv[0]} ({error.strerror}). Check ROLLCALL_VLLM_PYTHON.") from error

    def _wait_until_ready(self) -> None:
        """vLLM binds its socket at once, but listens only when the model is loaded."""
        deadline = time.monotonic() + _START_LIMIT_S
        while True:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(self.socket)) == 0:
                    break
            self.process.check(wait_s=0.25)
            if time.monotonic() > deadline:
                raise JobError(f"vLLM was not ready after {_START_LIMIT_S} s. {self.process.log_excerpt()}")
        self.process.interrupt_on_death()


def serve_command(model: Path, options: ServerOptions, dtype: torch.dtype, socket_path: Path) -> list[str]:
    """The user's arguments come last, where vLLM lets them override ours, in either spelling."""
    return [
        os.environ.get("ROLLCALL_VLLM_PYTHON", sys.executable),
        *("-m", "vllm.entrypoints.cli.main", "serve", str(model)),
        *("--uds", str(socket_path)),
        *("--dtype", str(dtype).removeprefix("torch.")),
        *("--max-model-len", str(options.max_prompt_len + options.max_response_len)),
        *("--gpu-memory-utilization", str(options.gpu_memory_utilization)),
        *("--tensor-parallel-size", str(options.rollout_tp)),
        *("--seed", str(options.seed)),
        *("--logprobs-mode", "processed_logprobs"),  # after temperature, as the trainer computes them
        *("--generation-config", "vllm"),
        *("--worker-extension-cls", "rollcall_runner.rollout.vllm_worker.WeightReceiver"),
        "--disable-uvicorn-access-log",
        *(["--enforce-eager"] if options.enforce_eager else []),
        *(["--enable-sleep-mode"] if options.sleeps else []),
        *(["--enable-return-routed-experts"] if options.routing_replay else []),
        *options.extra_args,
    ]


def _environment(device: torch.device, gpus: int, private_folder: Path) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_RPC_BASE_PATH": str(private_folder)}
    if device.type == "cpu":
        # Unbounded, the CPU back end takes most of the host's memory, and pins the cores that the trainer needs.
        defaults |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # vLLM's worker imports our extension, perhaps under another interpreter.
    ours = [str(Path(rollcall_runner.__file__).parents[1]), str(Path(rollcall.spec.__file__).parents[2])]
    path = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *ours]
    required = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, path)))}
    required["GLOO_SOCKET_IFNAME"] = "lo"  # an engine stays on its node, though the trainer may not
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        required["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[device.index : device.index + gpus])
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}  # we would not send it
    return defaults | inherited | required
