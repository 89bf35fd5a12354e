"""Runs one `vllm serve` process: on a private Unix socket, or on loopback with its control routes behind a token."""

from __future__ import annotations

import logging
import os
import re
import secrets
import shlex
import socket
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from rollcall.spec import UserError
from rollcall_runner.rollout.vllm import guard
from rollcall_runner.rollout.vllm.installed import python_path, vllm_python
from rollcall_runner.runtime.child_process import ChildProcess
from rollcall_runner.runtime.environment import trainers_variables
from rollcall_runner.runtime.errors import ChildDied
from rollcall_runner.runtime.ports import LOOPBACK, reserved_port
from rollcall_runner.runtime.private_network import is_private, tcp_socket

log = logging.getLogger(__name__)
_START_LIMIT_S = 1800
_STARTS = 3
_PORT_TAKEN = re.compile("EADDRINUSE|address already in use", re.IGNORECASE)


class VllmServer:
    def __init__(
        self,
        model: Path,
        arguments: Sequence[str],
        gpus: Sequence[int],
        private_folder: Path,
        log_file: Path,
        *,
        socket_path: Path | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Describes a server.

        `gpus` index the visible ones, and none means the CPU. Without `socket_path` it uses TCP.
        """
        self.socket = socket_path
        self.url = "http://vllm"  # on TCP, the real one once it is entered
        self.token = secrets.token_urlsafe(32)
        self.meanwhile: Callable[[], object] = lambda: None  # called once while it starts, say to start another
        self._command = [*vllm_command(), "serve", str(model)]
        self._arguments = arguments
        self._environment = {**server_environment(gpus, private_folder), **(variables or {})}
        self._environment[guard.TOKEN_VARIABLE] = self.token
        self._log_file = log_file

    def __enter__(self) -> VllmServer:
        """Starts the server and waits until it is ready. Its death then raises in the main thread."""
        with ExitStack() as cleanup:
            if self.socket:
                self._start(["--uds", str(self.socket)], str(self.socket))
            else:
                port = cleanup.enter_context(reserved_port())
                self.url = f"http://{LOOPBACK}:{port}"
                listening = ["--host", LOOPBACK, "--port", str(port), "--middleware", f"{guard.__name__}.Guard"]
                self._start(listening, (LOOPBACK, port))
            cleanup.callback(self.process.stop)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start(self, listening: list[str], address: str | tuple[str, int]) -> None:
        """Starts vLLM, and again if another engine has taken the port that it picked for its workers."""

        def is_ready() -> bool:
            """Says whether vLLM listens. It binds its socket at once, but listens only when the model is loaded."""
            with socket.socket(socket.AF_UNIX) if self.socket else tcp_socket() as probe:
                return probe.connect_ex(address) == 0

        for tries_left in reversed(range(_STARTS)):
            self._spawn([*self._command, *listening, *self._arguments])
            try:
                if tries_left == _STARTS - 1:
                    self.meanwhile()
                self.process.wait_until(is_ready, _START_LIMIT_S)
                self.process.interrupt_on_death()
            except BaseException as error:
                self.process.stop()
                if not (tries_left and isinstance(error, ChildDied) and _PORT_TAKEN.search(str(error))):
                    raise
                if self.socket:
                    self.socket.unlink(missing_ok=True)
            else:
                return

    def _spawn(self, argv: list[str]) -> None:
        log.info("Starting %s", shlex.join(argv))
        try:
            self.process = ChildProcess("vLLM", argv, self._environment, self._log_file)
        except OSError as error:
            raise UserError(f"cannot start {argv[0]} ({error.strerror}). Check ROLLCALL_VLLM_PYTHON.") from error


def vllm_command(module: str = "vllm.entrypoints.cli.main") -> list[str]:
    return [vllm_python(), "-m", module]


def server_environment(gpus: Sequence[int], private_folder: Path) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK, "VLLM_RPC_BASE_PATH": str(private_folder)}
    if not gpus:
        # Unbounded, the CPU back end takes most of the host's memory, and pins the cores that the trainer needs.
        defaults |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    required = {"PYTHONPATH": python_path()}
    required[guard.FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="engine-", dir=private_folder)
    # An engine stays on its node, though the trainer may not.
    required |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if is_private():  # there, neither the Hub nor the site's fabric can be reached
        required |= {"HF_HUB_OFFLINE": "1", "NCCL_NET": "Socket", "UCX_NET_DEVICES": "lo"}
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        required["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)
    withheld = {"VLLM_API_KEY", *(trainers_variables if gpus else ())}  # we would not send the key
    inherited = {name: value for name, value in os.environ.items() if name not in withheld}
    return defaults | inherited | required
