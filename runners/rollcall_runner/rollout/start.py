"""Starts the engines that a job's settings ask for, and chooses how they share the GPUs with the trainer."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from transformers import AutoConfig

from rollcall.fit.memory import Memory
from rollcall.fit.model_shape import ModelShape
from rollcall.spec.settings import RlRollout, RlSettings
from rollcall_runner.models.files import engine_flags
from rollcall_runner.models.hf_weights import HfWeights
from rollcall_runner.rollout.disaggregated import ReceivesWeights, SendsWeights, WeightLink
from rollcall_runner.rollout.embedded import EmbeddedEngine
from rollcall_runner.rollout.engine import Engine, Sampling
from rollcall_runner.rollout.placement import Colocated, Offloadable, Offloading, Placement
from rollcall_runner.rollout.router import Router, check_installed
from rollcall_runner.rollout.vllm.early import engine_log, engine_variables
from rollcall_runner.rollout.vllm.engine import VllmEngine
from rollcall_runner.rollout.vllm.front_end import PYTHONS_FLAGS
from rollcall_runner.rollout.vllm.installed import installed_release, vllm_python
from rollcall_runner.rollout.vllm.options import (
    engine_arguments,
    graph_arguments,
    loading_arguments,
    sequence_arguments,
)
from rollcall_runner.rollout.vllm.request_limits import limit_variables
from rollcall_runner.rollout.vllm.routed_engine import RoutedEngine
from rollcall_runner.rollout.vllm.server import VllmServer
from rollcall_runner.rollout.vllm.shortcuts import RUST, shortcuts_for
from rollcall_runner.rollout.vllm.standby import Standby
from rollcall_runner.rollout.weight_bucket import bucket_bytes
from rollcall_runner.runtime.compile_cache import lasting_path
from rollcall_runner.runtime.team import Team

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Folders:
    model: Path
    logs: Path
    private: Path


@dataclass(frozen=True)
class Serving:
    """Holds what a vLLM server's start needs beside the settings."""

    standby: Standby | None
    samplings: Sequence[Sampling]  # of training and of each evaluation

    @property
    def variables(self) -> dict[str, str]:
        return limit_variables(installed_release(vllm_python()), self.samplings)


def start_engine(
    team: Team, settings: RlSettings, dtype: torch.dtype, folders: Folders, cleanup: ExitStack, serving: Serving
) -> Engine | None:
    """Starts the engine, and returns once the trainer may take its own share of the GPU. vLLM may still be starting."""
    if not team.generates:
        return None
    hosts = team.side
    if settings.rollout.engine == "embedded":
        return EmbeddedEngine(folders.model, team.device, dtype, seed=f"{settings.seed}/{hosts.rank}")
    memory = estimate_memory(team, settings, dtype, folders.model)
    offloads = hosts.on_first(lambda: bool(memory and memory.offloads))
    routed, server = settings.rollout.router != "direct", None
    if routed:
        check_installed(settings.rollout.router_program)
    if hosts.rank % settings.rollout_tp == 0:
        server = _server(hosts, settings, dtype, folders, memory, offloads, serving)
        server.begin(cleanup)
        (server.wait_until_ready if routed else server.wait_until_measured)()
    engine = (RoutedEngine if routed else VllmEngine)(
        hosts, server, settings.rollout_tp, offloads, folders.model, dtype, folders.private
    )
    if isinstance(engine, RoutedEngine):
        workers = [url for url in hosts.gather(server.url if server else None) if url]
        router = _router(workers, settings.rollout, folders.logs)
        engine.route_through(cleanup.enter_context(router) if hosts.is_first else None)
    if offloads:
        log.info("vLLM and the trainer are offloaded in turn.")
        engine.sleep()
    return engine


def may_warm_up(team: Team, settings: RlSettings, engine: Engine | None) -> bool:
    """Says whether the trainer can use its GPUs while vLLM still starts. All of its ranks get the same answer.

    It cannot if the engine has several GPUs, since the two sides' collectives would wait for each other's time slices.
    """
    is_beside = type(engine) is VllmEngine and not engine.sleeps and engine.ranks == 1
    return team.device.type == "cuda" and settings.rollout.engine == "vllm" and (is_beside or not engine)


def _server(
    hosts: Team,
    settings: RlSettings,
    dtype: torch.dtype,
    folders: Folders,
    memory: Memory | None,
    sleeps: bool,
    serving: Serving,
) -> VllmServer:
    """Describes the vLLM server that runs on the GPUs of this rank and those that follow."""
    number, device = hosts.rank // settings.rollout_tp, hosts.device
    release = installed_release(vllm_python())
    gpus = range(device.index, device.index + settings.rollout_tp) if device.type == "cuda" else []
    arguments = [*engine_flags(folders.model), *release.flags, *loading_arguments(settings)]
    arguments += sequence_arguments(memory) + (graph_arguments(settings) if gpus and release.is_tuned else [])
    arguments += engine_arguments(settings, dtype, number, sleeps)
    has_stop_strings = any(each.stop for each in serving.samplings)
    shortcuts = shortcuts_for(release, settings, folders.model, arguments, bool(gpus), has_stop_strings)
    return VllmServer(
        lasting_path(folders.model, folders.private),
        arguments if RUST in shortcuts else [*PYTHONS_FLAGS, *arguments],
        gpus,
        folders.private,
        engine_log(folders.logs, number),
        socket_path=None if settings.rollout.router != "direct" else folders.private / f"vllm-{number}.sock",
        variables=engine_variables() | serving.variables,
        standby=serving.standby,
        shortcuts=shortcuts,
    )


def _router(workers: list[str], rollout: RlRollout, logs: Path) -> Router:
    program, extra_args = rollout.router_program, rollout.router_args
    return Router(workers, rollout.router, logs / "router.log", program=program, extra_args=extra_args)


def place(team: Team, engine: Engine | None, trainer: Offloadable | None, model: Path, dtype: torch.dtype) -> Placement:
    if engine and trainer:
        offloads = isinstance(engine, VllmEngine) and engine.sleeps
        return Offloading(cast(VllmEngine, engine), trainer) if offloads else Colocated(engine, trainer.weights)
    size = bucket_bytes(HfWeights(model).shapes.values(), dtype)
    if engine:
        return ReceivesWeights(WeightLink(team, size), engine)
    assert trainer
    return SendsWeights(WeightLink(team, size) if team.is_first else None, trainer.weights)


def estimate_memory(team: Team, settings: RlSettings, dtype: torch.dtype, model: Path) -> Memory | None:
    if team.device.type == "cpu":
        return None
    shape = ModelShape.of(AutoConfig.from_pretrained(model).to_dict())
    precision = "fp32" if dtype == torch.float32 else "bf16"
    teacher = None
    if settings.teacher and settings.steps:
        teacher = ModelShape.of(AutoConfig.from_pretrained(settings.teacher).to_dict())
    on_all = RlSettings({**settings.mapping, "gpus": team.size})
    return Memory(shape, on_all, precision, torch.cuda.mem_get_info()[1], teacher)
