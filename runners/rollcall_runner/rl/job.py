"""Builds the parts of an `rl` job from its spec, cheapest and likeliest to be wrong first, and runs the loop."""

from __future__ import annotations

import dataclasses
import logging
import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.dynamo_limits import DYNAMO
from rollcall_runner.hardware import DTYPES, avoid_fragmentation, usable_precision
from rollcall_runner.interrupts import TimeWarning
from rollcall_runner.model_files import fetch_model
from rollcall_runner.rl.chat import Chat
from rollcall_runner.rl.dataset import data_sources, load_problems
from rollcall_runner.rl.environments import load_environment
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.evaluation import Evaluation
from rollcall_runner.rl.fixed_samples import try_both_paths
from rollcall_runner.rl.loop import Loop
from rollcall_runner.rl.prompts import Prompt, PromptOrder, tokenize
from rollcall_runner.rl.rewards import load_reward
from rollcall_runner.rl.rollouts import Rollouts
from rollcall_runner.rl.sampler import Sampler
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rollout.dynamo_engine import start_dynamo
from rollcall_runner.rollout.engine import Sampling, stop_token_ids
from rollcall_runner.rollout.routed_engine import RoutedEngine
from rollcall_runner.rollout.start import Folders, estimate_memory, place, start_engine
from rollcall_runner.settings import pick
from rollcall_runner.team import Team
from rollcall_runner.telemetry.monitor import Monitor
from rollcall_runner.training.checkpoints import Checkpoints, saved_precision
from rollcall_runner.training.export import export_model
from rollcall_runner.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_rl(
    spec: JobSpec, folder: RunFolder, team: Team, private: Path, time_warning: TimeWarning
) -> dict[str, Any] | None:
    """The job's summary, or None where it saved and stopped for the time limit."""
    started, settings, project = time.monotonic(), spec.settings, Path(spec.project_dir)
    precision = team.on_first(
        lambda: saved_precision(folder.checkpoints) or usable_precision(spec.precision, team.device)
    )
    dtype = DTYPES[precision]
    reward = load_reward(settings["reward"], project)
    environment = load_environment(settings["environment"], project) if "environment" in settings else None
    problems = team.on_first(lambda: [load_problems(source, project) for source in data_sources(settings)])
    model = team.on_first(lambda: fetch_model(spec))
    tokenizer = _tokenizer(model)
    prompts, *held_out = team.on_first(lambda: [tokenize(p, tokenizer, settings["max-prompt-len"]) for p in problems])
    task = Task(Chat(tokenizer), reward, settings["reward-timeout"], settings["on-failure"], environment)
    sampling = _sampling(spec, model, task.chat)
    log.info("%d prompts; model %s on %d × %s", len(prompts), spec.model, team.size, team.device.type)

    with ExitStack() as cleanup:
        monitor = Monitor(spec, folder, team.is_first, cleanup)
        start = start_dynamo if spec.framework == DYNAMO else start_engine
        engine = start(team, settings, dtype, Folders(model, folder.logs, private), cleanup)
        if engine:
            monitor.show_engine(engine.address, team.side.rank // engine.ranks)
        if isinstance(engine, RoutedEngine) and engine.router:
            monitor.show_router(engine.router.metrics_url)
        checkpoints = Checkpoints(folder.checkpoints, settings["save-interval"], precision)
        trainer, resumed_at = None, 0
        if team.trains:
            avoid_fragmentation(team.device)
            trainer = Trainer(team.side, model, dtype, settings)
            resumed_at = checkpoints.restore(trainer)
            if settings.get("fixed-samples") and resumed_at == 0:
                try_both_paths(trainer, prompts, tokenizer, settings, folder)
            log.info("Training from step %d; log-probs by %s", resumed_at + 1, trainer.logp_backend)
        first_step = team.on_first(lambda: resumed_at)
        logprob_samples = None if settings["importance-cap"] else settings["rollout"]["logprob-samples"]
        sampler = Sampler(team, engine, task, settings["algorithm"] != "dr-grpo", logprob_samples)
        order = PromptOrder(prompts, settings["prompts-per-step"], settings["seed"], settings["data"]["shuffle"])
        loop = Loop(
            team,
            Rollouts(sampler, order, sampling, settings["steps"], settings["resample-tied"], settings["overlap"]),
            trainer,
            place(team, engine, trainer, model, dtype),
            _evaluation(settings, held_out[0] if held_out else [], sampler, sampling, folder),
            checkpoints,
            StepLog(team, folder, first_step, monitor),
        )
        if not loop.run(range(first_step, settings["steps"]), time_warning):
            return None
        if trainer:
            export_model(team.side, trainer.weights(), model, tokenizer, folder.export)
        team.barrier()
    if not (trainer and team.is_first):
        return {}
    memory = estimate_memory(team, settings, dtype, model)
    return _summary(folder.read_metrics()) | {
        **({"peak_vram_estimate_bytes": round(sum(memory.trainer().values()))} if memory else {}),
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


def _sampling(spec: JobSpec, model: Path, chat: Chat) -> Sampling:
    settings = spec.settings
    if unknown := [token for token in settings["stop-token-ids"] if token >= len(chat.tokenizer)]:
        cause = f"the model's {len(chat.tokenizer)} tokens have no id {unknown[0]}."
        raise UserError(f"{spec.origin}: {cause} Correct `stop-token-ids`.")
    resolved = {
        "stop-token-ids": sorted({*stop_token_ids(model, chat.tokenizer.eos_token_id), *settings["stop-token-ids"]}),
        "bad-words-token-ids": chat.bad_word_ids(settings["bad-words"]),
        "cache-salt": settings["rollout"].get("cache-salt", spec.id),
    }
    return pick(Sampling, settings | resolved)


def _evaluation(
    settings: dict[str, Any], prompts: list[Prompt], sampler: Sampler, sampling: Sampling, folder: RunFolder
) -> Evaluation:
    options = settings["eval"]
    own = dataclasses.replace(
        sampling, temperature=options["temperature"], samples_per_prompt=options["samples-per-prompt"]
    )
    interval, before = options["interval"], options["before-training"]
    prompts = prompts[: options.get("max-prompts")]
    return Evaluation(prompts, sampler, own, interval, before, settings["steps"], folder.samples)


def _summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    rewards = [row["rollout/reward_mean"] for row in rows]
    window = max(1, len(rows) // 5)  # one step's reward is too noisy to compare
    evaluations = {"eval_first": rows[0].get("eval_initial/reward_mean"), "eval_last": rows[-1].get("eval/reward_mean")}
    return {
        "steps": len(rows),
        "updates": sum(row["train/updates"] for row in rows),
        "reward_first": statistics.fmean(rewards[:window]),
        "reward_last": statistics.fmean(rewards[-window:]),
        "fallbacks": rows[-1]["train/rl_kernel_fallback_count"],
        "logprob_gap_max": max(row["train/rollout_logprob_abs_diff"] for row in rows),
    } | {name: value for name, value in evaluations.items() if value is not None}
