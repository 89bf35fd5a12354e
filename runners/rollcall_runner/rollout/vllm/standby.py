"""Starts vLLM's process before its arguments are known, so that it imports vLLM while the runner imports the trainer.

Run as a program, it imports vLLM, waits for the order in the file that it is given, and becomes `vllm serve`.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollcall.spec import write_json
from rollcall_runner.rollout.vllm.installed import vllm_python
from rollcall_runner.rollout.vllm.patches import patch_server
from rollcall_runner.runtime.child_process import ChildProcess
from rollcall_runner.runtime.importing import lasting_objects

_POLL_S = 0.05


class Standby:
    def __init__(self, environment: Mapping[str, str], order: Path, log_file: Path) -> None:
        self._environment, self._order = environment, order
        self.process = ChildProcess("vLLM", [vllm_python(), "-m", __name__, str(order)], environment, log_file)

    def order(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        """Tells the waiting process to serve. It is too late for variables that vLLM reads as it is imported."""
        changed = {name: value for name, value in environment.items() if self._environment.get(name) != value}
        write_json(self._order, {"arguments": list(arguments), "variables": changed})


def _serve(order: Path) -> None:
    with lasting_objects():
        importlib.import_module("vllm.entrypoints.cli.serve")
    while not order.exists():
        time.sleep(_POLL_S)
    given = json.loads(order.read_bytes())
    order.unlink()  # it holds the server's token
    os.environ.update(given["variables"])
    patch_server()
    sys.argv[1:] = given["arguments"]
    importlib.import_module("vllm.entrypoints.cli.main").main()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
