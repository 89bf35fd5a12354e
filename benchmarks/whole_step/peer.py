"""Runs verl or TRL in processes of its own, with its own log and compile caches."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
from benchmarks.whole_step import gate
from benchmarks.whole_step.task import CACHES, Task
from benchmarks.whole_step.turns import ContenderError, watch

_VARIABLES = {
    **{"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"},
    # vLLM and the collectives then stay on loopback.
    **{"VLLM_HOST_IP": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"},
}
_LOG_TAIL = 4000


class Peer:
    """Its command must call `gate.wait_for_turn` once."""

    def __init__(self, task: Task, name: str) -> None:
        self.task, self._home = task, task.folder / name
        self._is_warm, self._is_stopped = (self._home / CACHES[0]).exists(), False
        self._home.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="run-", dir=self._home))
        self._log, self._gate = self.folder / "output.log", gate.Gate(self.folder)

    def launch(self, command: Sequence[str], variables: dict[str, str]) -> None:
        # It starts in its own folder, so the path must hold no relative name.
        path = [str(Path(__file__).parents[2]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, path)), gate.VARIABLE: str(self._gate.path)}
        own |= {each: str(self._home / each) for each in CACHES}
        if not importlib.util.find_spec("flashinfer"):
            own["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # vLLM would import it without looking.
        self._started = time.time()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | _VARIABLES | variables | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def hold(self) -> None:
        self._watch(self._gate.is_reached, "its first step")
        self._start_s = time.time() - self._started

    def take_steps(self, file: Path) -> tuple[list[tuple[float, Any]], dict[str, Any]]:
        """Opens the gate. It returns the JSON line of each step with the time at which it came, and the start."""
        times: list[float] = []

        def are_done() -> bool:
            times.extend([time.time()] * (file.read_bytes().count(b"\n") - len(times)))
            return len(times) >= self.task.steps

        file.touch()
        self._gate.open()
        self._watch(are_done, f"the end of its {self.task.steps} steps")
        lines = list(zip(times, map(json.loads, file.read_text().splitlines()[: self.task.steps]), strict=False))
        return lines, {"start_s": self._start_s, "caches": "warm" if self._is_warm else "cold"}

    def stop(self) -> None:
        """Ends orphans too, such as Ray's after a crash, so that the next contender finds the GPU empty."""
        while not self._is_stopped and (family := self._family()):
            for each in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            psutil.wait_procs(family, timeout=1)
        self._is_stopped = True  # The id may now go to a stranger.
        self._gate.open()

    def _family(self) -> set[psutil.Process]:
        found = set()
        for each in psutil.process_iter():
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
                if os.getsid(each.pid) == self._process.pid and each.status() != psutil.STATUS_ZOMBIE:
                    found |= {each, *each.children(recursive=True)}
        return found

    def _watch(self, is_reached: Callable[[], bool], goal: str) -> None:
        try:
            watch(is_reached, lambda: self._process.poll() is not None, self.task.patience_s, goal)
        except ContenderError as error:
            print(self._log.read_text(errors="replace")[-_LOG_TAIL:], file=sys.stderr, flush=True)
            raise ContenderError(f"{error}: see {self._log}") from None
