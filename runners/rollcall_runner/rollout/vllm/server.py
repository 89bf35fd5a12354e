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
from typing import NamedTuple

from rollcall_runner.rollout.vllm import guard, patches
from rollcall_runner.rollout.vllm.installed import PYTHON_VARIABLE, python_path, vllm_python
from rollcall_runner.rollout.vllm.standby import Standby
from rollcall_runner.runtime.child_process import ChildProcess
from rollcall_runner.runtime.environment import trainers_variables
from rollcall_runner.runtime.errors import ChildDied, starting
from rollcall_runner.runtime.ports import LOOPBACK, reserved_port
from rollcall_runner.runtime.private_network import is_private, tcp_socket

log = logging.getLogger(__name__)
START_LIMIT_S = 1800
_STARTS = 3
_PORT_TAKEN = re.compile("EADDRINUSE|address already in use", re.IGNORECASE)
_HAS_MEASURED = re.compile("GPU KV cache size")


class Shortcut(NamedTuple):
    """Describes a faster way to run vLLM. A server that logs `fault` and fails to start is started without it."""

    name: str
    variables: Mapping[str, str]
    fault: re.Pattern[str]
    arguments_without: Sequence[str] = ()
    arguments: Sequence[str] = ()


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
        standby: Standby | None = None,
        shortcuts: Sequence[Shortcut] = (),
    ) -> None:
        """Describes a vLLM server, which starts when it is entered.

        `gpus` are indices among the visible GPUs; with none it runs on the CPU. Without `socket_path` it uses TCP.
        """
        self.socket = socket_path
        self.url = "http://vllm"  # on TCP, `begin` replaces this with the real address
        self.token = secrets.token_urlsafe(32)
        self.meanwhile: Callable[[], object] = lambda: None  # called once while it starts, say to start another
        self._model, self._arguments, self._standby, self._shortcuts = model, arguments, standby, list(shortcuts)
        self._environment = {**server_environment(gpus, private_folder), **(variables or {})}
        self._environment[guard.TOKEN_VARIABLE] = self.token
        self._log_file, self._is_ready = log_file, False

    def __enter__(self) -> VllmServer:
        """Starts the server and waits until it is ready."""
        with ExitStack() as cleanup:
            self.begin(cleanup)
            self.meanwhile()
            self.wait_until_ready()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def begin(self, cleanup: ExitStack) -> None:
        self._address: str | tuple[str, int] = str(self.socket)
        self._listening = ["--uds", str(self.socket)]
        if not self.socket:
            port = cleanup.enter_context(reserved_port())
            self.url, self._address = f"http://{LOOPBACK}:{port}", (LOOPBACK, port)
            self._listening = ["--host", LOOPBACK, "--port", str(port), "--middleware", f"{guard.__name__}.Guard"]
        self._spawn()
        cleanup.callback(lambda: self.process.stop())  # a second start replaces the process

    def wait_until_measured(self) -> None:
        """Waits until vLLM has sized its KV cache, if it does so by the free memory. Others may then take the rest."""
        if not any(patches.OWN_MEMORY in each.variables.get(patches.VARIABLE, "") for each in self._shortcuts):
            self._wait_until(lambda: self.process.has_logged(_HAS_MEASURED) or self._answers())

    def wait_until_ready(self) -> None:
        """Waits until the server answers. Its death then raises in the main thread."""
        if not self._is_ready:
            self._wait_until(self._answers)
            self._is_ready = True
            self.process.interrupt_on_death()

    def _wait_until(self, is_reached: Callable[[], bool]) -> None:
        """Starts vLLM again if a shortcut has failed, or another engine took the port that it picked for its own."""
        for tries_left in reversed(range(_STARTS)):
            try:
                self.process.wait_until(is_reached, START_LIMIT_S)
            except ChildDied as error:
                self.process.stop()
                if not (tries_left and (self._drops_a_shortcut() or _PORT_TAKEN.search(str(error)))):
                    raise
                self.process.wait_until_gone()
                if self.socket:
                    self.socket.unlink(missing_ok=True)
                self._spawn()
            else:
                return

    def _drops_a_shortcut(self) -> bool:
        if failed := next((each for each in self._shortcuts if self.process.has_logged(each.fault)), None):
            log.warning("vLLM starts again without %s. %s", failed.name, self.process.log_excerpt())
            self._shortcuts.remove(failed)
            self._arguments = [*failed.arguments_without, *self._arguments]
        return bool(failed)

    def _answers(self) -> bool:
        """Says whether vLLM listens. It binds its socket at once, but listens only when the model is loaded."""
        with socket.socket(socket.AF_UNIX) if self.socket else tcp_socket() as probe:
            return probe.connect_ex(self._address) == 0

    def _spawn(self) -> None:
        flags = [word for each in self._shortcuts for word in each.arguments]
        arguments = ["serve", str(self._model), *self._listening, *flags, *self._arguments]
        variables = {name: value for each in self._shortcuts for name, value in each.variables.items()}
        argv, environment = [*vllm_command(), *arguments], self._environment | variables
        log.info("Starting %s", shlex.join([*(f"{name}={value}" for name, value in variables.items()), *argv]))
        if self._standby:
            self._standby.order(arguments, environment)
            self.process, self._standby = self._standby.process, None
            return
        with starting(argv[0], PYTHON_VARIABLE):
            self.process = ChildProcess("vLLM", argv, environment, self._log_file)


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
    withheld = {"VLLM_API_KEY", *(trainers_variables if gpus else ())}  # our requests carry no API key
    inherited = {name: value for name, value in os.environ.items() if name not in withheld}
    return defaults | inherited | required
