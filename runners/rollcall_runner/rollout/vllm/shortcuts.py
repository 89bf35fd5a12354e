"""Chooses the faster ways to run vLLM that its release and a job's settings allow."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from rollcall.spec.releases import Release
from rollcall.spec.settings import RlSettings
from rollcall_runner.rollout.vllm import patches
from rollcall_runner.rollout.vllm.front_end import PYTHONS_FLAGS, SWITCH, why_not_rust
from rollcall_runner.rollout.vllm.server import START_LIMIT_S, Shortcut

log = logging.getLogger(__name__)
_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
FORKING = Shortcut("forking", {_METHOD: "fork"}, re.compile("forked subprocess|initialization error"))
RUST = Shortcut(
    "its Rust front end",
    # By default the Rust front end gives a large model only ten minutes, and colours its log.
    {SWITCH: "1", "VLLM_ENGINE_READY_TIMEOUT_S": str(START_LIMIT_S), "NO_COLOR": "1"},
    re.compile(r"RustFrontend \(PID: \d+\) died"),
    PYTHONS_FLAGS,
)
SCHEDULER = Shortcut(
    "Rollcall's scheduler",
    {},
    re.compile(r'rollout/vllm/scheduler\.py", line'),
    arguments=("--scheduler-cls", "rollcall_runner.rollout.vllm.scheduler.create"),
)


def patched(*names: str) -> Shortcut:
    return Shortcut("Rollcall's patches", {patches.VARIABLE: ",".join(names)}, re.compile(r'vllm/patches\.py", line'))


def shortcuts_for(
    release: Release, settings: RlSettings, model: Path, arguments: Sequence[str], on_gpu: bool, has_stop_strings: bool
) -> list[Shortcut]:
    forks = release.forks and on_gpu and not torch.version.hip and _METHOD not in os.environ
    uses_rust = release.has_rust_front_end
    if uses_rust and (cause := why_not_rust(settings, model, arguments, has_stop_strings)):
        log.info("vLLM serves through its Python front end, since %s.", cause)
        uses_rust = False
    chosen = [FORKING] * forks + [RUST] * uses_rust + [SCHEDULER] * release.is_tuned
    if release.is_tuned and on_gpu and not torch.version.hip:
        # An engine of several GPUs must measure NCCL's buffers. A router or offloading makes the trainer wait anyway.
        is_beside = settings.rollout_tp == 1 and settings.rollout.router == "direct" and not settings.rollout_gpus
        shares_start = is_beside and "--enable-sleep-mode" not in arguments
        chosen.append(patched(*patches.ALWAYS, *[patches.OWN_MEMORY] * shares_start))
    return chosen
