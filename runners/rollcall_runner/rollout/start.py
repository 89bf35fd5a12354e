"""Starts the engines that a job's settings ask for, and chooses how they share the GPUs with the trainer."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from rollcall.spec.memory import Memory
from rollcall.spec.model_shape import ModelShape
from rollcall_runner.rollout.embedded import EmbeddedEngine
from rollcall_runner.rollout.engine import Engine
from rollcall_runner.rollout.placement import InTurns, Offloadable, Placement, SideBySide
from rollcall_runner.rollout.vllm_engine import VllmEngine
from rollcall_runner.rollout.vllm_server import ServerOptions, VllmServer
from rollcall_runner.settings import pick
from rollcall_runner.team import Team

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Folders:
    model: Path
    logs: Path
    private: Path


def start_engine(
    team: Team, settings: Mapping[str, Any], dtype: torch.dtype, folders: Folders, cleanup: ExitStack
) -> tuple[Engine, Callable[[Offloadable], Placement]]:
    """Build the trainer only afterwards: vLLM sizes its cache by the memory that is free while it starts."""
    engine: Engine
    if settings["rollout"]["engine"] == "embedded":
        engine = EmbeddedEngine(folders.model, team.device, dtype, seed=f"{settings['seed']}/{team.rank}")
        return engine, lambda trainer: SideBySide(engine, trainer.weights)

    in_turns = team.on_first(lambda: _must_take_turns(team, settings, dtype, folders.model))
    options = pick(ServerOptions, {**settings, **settings["rollout"], "sleeps": in_turns})
    server = None
    if team.rank % options.rollout_tp == 0:
        server = VllmServer(folders.model, options, team, dtype, folders.private, folders.logs)
        cleanup.enter_context(server).wait_until_ready()
    engine = vllm = VllmEngine(team, server, options.rollout_tp, folders.model, dtype, folders.private)
    if not in_turns:
        return engine, lambda trainer: SideBySide(engine, trainer.weights)
    log.info("vLLM and the trainer take turns on the GPUs.")
    vllm.sleep()
    return engine, lambda trainer: InTurns(vllm, trainer)


def _must_take_turns(team: Team, settings: Mapping[str, Any], dtype: torch.dtype, model: Path) -> bool:
    if team.device.type == "cpu":
        return False
    shape = ModelShape.of(AutoConfig.from_pretrained(model).to_dict())
    precision = "fp32" if dtype == torch.float32 else "bf16"
    return Memory(shape, {**settings, "gpus": team.size}, precision, torch.cuda.mem_get_info()[1]).takes_turns
