"""Begins an `rl` job's engine before the runner has imported torch. Nothing here may import it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollcall.fit.limits import rank_count
from rollcall.spec import JobSpec
from rollcall_runner.rollout.vllm import server
from rollcall_runner.rollout.vllm.front_end import SWITCH
from rollcall_runner.rollout.vllm.installed import installed_release, vllm_python
from rollcall_runner.rollout.vllm.standby import Standby

_CONTROL_ROUTES_ON = {"VLLM_SERVER_DEV_MODE": "1"}


def engine_variables() -> dict[str, str]:
    """Returns an engine's variables. They choose the Python front end, which only a shortcut may change."""
    return _CONTROL_ROUTES_ON | {SWITCH: "0"} | dict(installed_release(vllm_python()).variables)


def engine_log(logs: Path, number: int) -> Path:
    return logs / (f"vllm-{number}.log" if number else "vllm.log")


@contextmanager
def standing_by(spec: JobSpec, rank: int, local_rank: int, private: Path, logs: Path) -> Iterator[Standby | None]:
    """Yields the process that will be this rank's vLLM server, or None if the rank leads none."""
    settings = spec.rl
    first_host = rank_count(spec) - settings.rollout_gpus if settings.rollout_gpus else 0
    number, place = divmod(rank - first_host, settings.rollout_tp)
    if spec.framework != "vllm" or settings.rollout.engine != "vllm" or number < 0 or place:
        yield None
        return
    gpus = range(local_rank, local_rank + settings.rollout_tp) if spec.gpus else ()
    environment = server.server_environment(gpus, private) | engine_variables()
    standby = Standby(environment, private / f"order-{number}.json", engine_log(logs, number))
    try:
        yield standby
    finally:
        standby.process.stop()
