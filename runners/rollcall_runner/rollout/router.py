"""Runs a vllm-router or SMG process in front of workers that are already up."""

from __future__ import annotations

import importlib.util
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rollcall.spec import UserError
from rollcall_runner.runtime.child_process import ChildProcess
from rollcall_runner.runtime.errors import starting
from rollcall_runner.runtime.ports import LOOPBACK, reserved_port
from rollcall_runner.runtime.server_requests import request

log = logging.getLogger(__name__)
SESSION_HEADER = "X-Session-ID"
_START_LIMIT_S = 120
# By default a worker stays out for a minute after a few dropped connections, and a dead one stays in for three.
_QUICK_TO_JUDGE = (
    *("--cb-timeout-duration-secs", "2"),
    *("--health-check-interval-secs", "2"),
    *("--health-check-timeout-secs", "30"),
    *("--worker-startup-check-interval", "1"),
    *("--request-timeout-secs", "43200"),  # a long completion may queue behind thousands
)


class Router:
    def __init__(
        self,
        workers: Sequence[str],
        policy: str,
        log_file: Path,
        *,
        program: str = "vllm-router",
        extra_args: Sequence[str] = (),
    ) -> None:
        """Describes a vllm-router or `smg` process. `url` and `metrics_port` are set once it is entered."""
        self.workers = [url.rstrip("/").removesuffix("/v1") for url in workers]
        self.program, self._policy, self._extra_args = program, policy, extra_args
        self._log_file = log_file

    @property
    def metrics_url(self) -> str:
        return f"http://{LOOPBACK}:{self.metrics_port}/metrics"

    def __enter__(self) -> Router:
        """Starts the router and waits until all workers are healthy. Its death then raises in the main thread."""
        with ExitStack() as cleanup:
            self._port = cleanup.enter_context(reserved_port())
            self.metrics_port = cleanup.enter_context(reserved_port())
            self.url = f"http://{LOOPBACK}:{self._port}"
            argv = self._command()
            log.info("Starting %s", shlex.join(argv))
            with starting(argv[0], "ROLLCALL_ROUTER_PYTHON"):
                self.process = ChildProcess(self.program, argv, _environment(), self._log_file)
            cleanup.callback(self.process.stop)
            self.process.wait_until(self._is_ready, _START_LIMIT_S)
            self.process.interrupt_on_death()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _command(self) -> list[str]:
        is_smg = self.program == "smg"
        return [
            os.environ.get("ROLLCALL_ROUTER_PYTHON", sys.executable),
            *("-m", f"{_package(self.program)}.launch_router"),
            *("--host", LOOPBACK, "--port", str(self._port)),
            *("--prometheus-host", LOOPBACK, "--prometheus-port", str(self.metrics_port)),
            *("--worker-urls", *self.workers),
            *("--policy", "consistent_hashing" if is_smg and self._policy == "consistent_hash" else self._policy),
            *(["--routing-key-headers", SESSION_HEADER.lower()] if is_smg else []),
            *_QUICK_TO_JUDGE,
            *self._extra_args,
        ]

    def _is_ready(self) -> bool:
        try:
            readiness = request("GET", f"{self.url}/readiness", timeout_s=5).json()
            return readiness.get("healthy_workers", 0) >= len(self.workers)
        except (OSError, ValueError):
            return False


def check_installed(program: str) -> None:
    """Refuses a router that is not installed. Call it before the engines start, which takes minutes."""
    if "ROLLCALL_ROUTER_PYTHON" not in os.environ and not importlib.util.find_spec(_package(program)):
        fix = "Install it with pip, or for a container, with `rollcall images add`."
        raise UserError(f"the router `{program}` is not installed. {fix}")


def _package(program: str) -> str:
    return program.replace("-", "_")


def _environment() -> dict[str, str]:
    """Returns the router's environment without proxies, which would divert its requests for its own node."""
    kept = {name: value for name, value in os.environ.items() if name.lower() not in ("http_proxy", "all_proxy")}
    return {"RUST_LOG": "warn"} | kept  # else it logs three lines a request, even with `--log-level warning`
