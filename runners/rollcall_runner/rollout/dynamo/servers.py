"""Starts Dynamo's frontend and vLLM workers on one node. They find each other through a private folder."""

from __future__ import annotations

import json
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rollcall_runner.rollout.dynamo.dialect import SERVED_NAME
from rollcall_runner.rollout.vllm.installed import PYTHON_VARIABLE
from rollcall_runner.rollout.vllm.server import server_environment, vllm_command
from rollcall_runner.runtime.child_process import ChildProcess
from rollcall_runner.runtime.errors import JobError, starting
from rollcall_runner.runtime.ports import LOOPBACK, reserved_port
from rollcall_runner.runtime.server_requests import request

log = logging.getLogger(__name__)
_START_LIMIT_S = 1800
_JOIN_LIMIT_S = 120
# Dynamo reads this port as a signed 16-bit number, and the ports that the kernel picks are too high for that.
_CONTROL_PORTS = range(20000, 32768)
_KV_TRANSFER = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"})


class Frontend:
    def __init__(self, private: Path, log_file: Path, cleanup: ExitStack) -> None:
        self._port, self._listing_port = (cleanup.enter_context(reserved_port()) for _ in range(2))
        self.url = f"http://{LOOPBACK}:{self._port}"
        arguments = ["--http-host", LOOPBACK, "--http-port", str(self._port)]
        arguments += ["--router-session-affinity-ttl-secs", "3600"]
        variables = {"DYN_ENABLE_RL": "true", "DYN_RL_PORT": str(self._listing_port)}
        environment = _environment([], private) | variables
        self.process = _start("Dynamo's frontend", "dynamo.frontend", arguments, environment, log_file, cleanup)
        self.process.wait_until(lambda: bool(_ask(self._port, "/v1/models")), _START_LIMIT_S)
        self.process.interrupt_on_death()

    def wait_for(self, workers: Sequence[str]) -> None:
        """Waits until the frontend serves the model and lists each worker's control URL."""

        def has_them() -> bool:
            listed = {each.get("system_url") for each in _ask(self._listing_port, "/v1/rl/workers").get("workers", ())}
            return listed >= set(workers) and bool(_ask(self._port, "/v1/models").get("data"))

        self.process.wait_until(has_them, _JOIN_LIMIT_S)


class Worker:
    def __init__(
        self,
        model: Path,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        role: str,
        gpus: Sequence[int],
        private: Path,
        log_file: Path,
        cleanup: ExitStack,
    ) -> None:
        """Starts a worker and waits until it is ready. `role` is agg, prefill or decode; `arguments` are vLLM's."""
        self._port = cleanup.enter_context(reserved_port(_CONTROL_PORTS, "Dynamo's worker"))
        self.url = f"http://{LOOPBACK}:{self._port}"
        own = ["--model", str(model), "--served-model-name", SERVED_NAME, "--enable-rl", "--disaggregation-mode", role]
        variables = {**variables, "DYN_SYSTEM_HOST": LOOPBACK, "DYN_SYSTEM_PORT": str(self._port)}
        if role != "agg":
            own += ["--kv-transfer-config", _KV_TRANSFER]
            variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(cleanup.enter_context(reserved_port()))
        own += [word for word in arguments if word != "--disable-uvicorn-access-log"]  # Dynamo runs no uvicorn
        environment = _environment(gpus, private) | variables
        self.process = _start("Dynamo's worker", "dynamo.vllm", own, environment, log_file, cleanup)
        self.process.wait_until(lambda: _ask(self._port, "/health").get("status") == "ready", _START_LIMIT_S)
        self.process.interrupt_on_death()

    def control(self, route: str, body: Mapping[str, object]) -> None:
        """Calls a control route and checks its body, since these routes report a failure with HTTP 200."""
        reply = _ask(self._port, f"/engine/{route}", body, patience_s=None)
        if reply.get("status") != "ok":
            self.process.check(wait_s=0 if reply else 15)
            cause = reply.get("message") or reply or "no answer"
            raise JobError(f"Dynamo's worker failed {route}: {cause}. {self.process.log_excerpt()}")


def _environment(gpus: Sequence[int], private: Path) -> dict[str, str]:
    """Returns a server's environment, which must not join a deployment that the user's shell points at."""
    inherited = server_environment(gpus, private)
    quiet = {"DYN_LOG": "info,dynamo_runtime=warn,dynamo_llm=warn,tower_http=off", "DYN_SDK_DISABLE_ANSI_LOGGING": "1"}
    return (quiet | {name: value for name, value in inherited.items() if name != "NATS_SERVER"}) | {
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(private / "dynamo"),
        "DYN_REQUEST_PLANE": "tcp",
        "DYN_EVENT_PLANE": "zmq",
        "DYN_TCP_RPC_HOST": LOOPBACK,
        "DYN_TCP_RESPONSE_STREAM_HOST": "lo",  # this takes an interface, despite its name
        "VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK,
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), LOOPBACK])),
    }


def _start(
    name: str, module: str, arguments: list[str], environment: dict[str, str], log_file: Path, cleanup: ExitStack
) -> ChildProcess:
    argv = [*vllm_command(module), *arguments]
    log.info("Starting %s", shlex.join(argv))
    with starting(argv[0], PYTHON_VARIABLE):
        process = ChildProcess(name, argv, environment, log_file)
    cleanup.callback(process.stop)
    return process


def _ask(port: int, route: str, body: Mapping[str, object] | None = None, patience_s: float | None = 5) -> Any:
    """Returns the JSON object that a route answers with, or an empty one on any failure."""
    try:
        method = "GET" if body is None else "POST"
        return dict(request(method, f"http://{LOOPBACK}:{port}{route}", patience_s, json=body).json())
    except (OSError, ValueError, TypeError):
        return {}
