"""Builds the parts of an `rl` job from its spec, cheapest and likeliest to be wrong first, and runs the loop."""

from __future__ import annotations

import functools
import logging
import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall_runner.hardware import DTYPES, claim_device, usable_precision
from rollcall_runner.interrupts import TimeWarning
from rollcall_runner.model_files import fetch_model
from rollcall_runner.rl.dataset import DataSource, load_problems
from rollcall_runner.rl.loop import Loop
from rollcall_runner.rl.prompts import PromptOrder, tokenize
from rollcall_runner.rl.rewards import load_reward
from rollcall_runner.rl.samples import Scorer
from rollcall_runner.rollout.embedded import EmbeddedEngine
from rollcall_runner.rollout.engine import Engine, Sampling, stop_token_ids
from rollcall_runner.rollout.vllm_engine import VllmEngine
from rollcall_runner.rollout.vllm_server import ServerOptions, VllmServer
from rollcall_runner.settings import pick
from rollcall_runner.telemetry.metrics import MetricsLog
from rollcall_runner.training.checkpoints import Checkpoints, saved_precision
from rollcall_runner.training.export import export_model
from rollcall_runner.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_rl(spec: JobSpec, folder: RunFolder, time_warning: TimeWarning) -> dict[str, Any] | None:
    """The job's summary, or None where it saved and stopped for the time limit."""
    started, settings, project = time.monotonic(), spec.settings, Path(spec.project_dir)
    device = claim_device(spec.gpus)
    precision = saved_precision(folder.checkpoints) or usable_precision(spec.precision, device)
    dtype = DTYPES[precision]
    source = pick(DataSource, settings["data"])
    problems = load_problems(source, project)
    reward = load_reward(settings["reward"], project)
    model = fetch_model(spec)
    tokenizer = _tokenizer(model)
    prompts = tokenize(problems, tokenizer, settings["max-prompt-len"])
    log.info("%d prompts; model %s on %s", len(prompts), spec.model, device)
    sampling = pick(Sampling, settings | {"stop-token-ids": stop_token_ids(model, tokenizer.eos_token_id)})

    with ExitStack() as cleanup:
        engine = _start_engine(settings, sampling, model, device, dtype, folder, cleanup)
        trainer = Trainer.from_settings(model, device, dtype, settings)
        checkpoints = Checkpoints(folder.checkpoints, settings["save-interval"], precision)
        first_step = checkpoints.restore(trainer)
        engine.load_weights(trainer.weights())
        log.info("Training from step %d; log-probs by %s", first_step, trainer.logp_backend)
        loop = Loop(
            PromptOrder(prompts, settings["prompts-per-step"], settings["seed"], source.shuffle),
            engine,
            Scorer(reward, functools.partial(tokenizer.decode, skip_special_tokens=True)),
            trainer,
            checkpoints,
            MetricsLog(folder, first_step),
            folder,
        )
        if not loop.run(range(first_step, settings["steps"]), time_warning):
            return None
        export_model(trainer.weights(), model, tokenizer, folder.export)
    return _summary(folder.read_metrics()) | {
        "engine": settings["rollout"]["engine"],
        "precision": precision,
        "logp_backend": trainer.logp_backend,
        "seconds": round(time.monotonic() - started, 1),
        "checkpoint": str(folder.export),
    }


def _tokenizer(model: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(model)
    except Exception as error:  # the tokenizers library raises the bare class
        raise UserError(f"{model}: the tokenizer does not load ({error}). Save or download it again.") from error


def _start_engine(
    settings: dict[str, Any],
    sampling: Sampling,
    model: Path,
    device: torch.device,
    dtype: torch.dtype,
    folder: RunFolder,
    cleanup: ExitStack,
) -> Engine:
    if settings["rollout"]["engine"] == "embedded":
        return EmbeddedEngine(model, sampling, device, dtype, settings["seed"])
    options = pick(ServerOptions, settings | settings["rollout"])
    server = cleanup.enter_context(VllmServer(model, options, device, dtype, folder.logs / "vllm.log"))
    server.wait_until_ready()  # vLLM sizes its cache by what is free, so the trainer must not allocate meanwhile
    return VllmEngine(server, sampling, model, device)


def _summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    rewards = [row["rollout/reward_mean"] for row in rows]
    window = max(1, len(rows) // 5)  # one step's reward is too noisy to compare
    return {
        "steps": len(rows),
        "reward_first": statistics.fmean(rewards[:window]),
        "reward_last": statistics.fmean(rewards[-window:]),
        "fallbacks": rows[-1]["train/rl_kernel_fallback_count"],
        "logprob_gap_max": max(row["train/rollout_logprob_abs_diff"] for row in rows),
    }
