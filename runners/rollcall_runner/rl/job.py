"""Builds the parts of an `rl` job from its spec, cheapest and likeliest to be wrong first, and runs the loop."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.dynamo_limits import DYNAMO
from rollcall_runner.hardware import DTYPES, avoid_fragmentation, usable_precision
from rollcall_runner.interrupts import TimeWarning
from rollcall_runner.rl.evaluation import evaluation_of
from rollcall_runner.rl.fixed_samples import try_both_paths
from rollcall_runner.rl.loop import Loop
from rollcall_runner.rl.prompts import PromptOrder
from rollcall_runner.rl.rollouts import Rollouts
from rollcall_runner.rl.sampler import Sampler
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rl.summary import summarize
from rollcall_runner.rl.workload import prepare_workload
from rollcall_runner.rollout.dynamo_engine import start_dynamo
from rollcall_runner.rollout.routed_engine import RoutedEngine
from rollcall_runner.rollout.start import Folders, estimate_memory, place, start_engine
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
    started, settings = time.monotonic(), spec.settings
    precision = team.on_first(
        lambda: saved_precision(folder.checkpoints) or usable_precision(spec.precision, team.device)
    )
    dtype = DTYPES[precision]
    work = prepare_workload(spec, team)
    model, prompts, sampling = work.model, work.prompts, work.sampling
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
                try_both_paths(trainer, prompts, work.task.chat.tokenizer, settings, folder)
            log.info("Training from step %d; log-probs by %s", resumed_at + 1, trainer.logp_backend)
        first_step = team.on_first(lambda: resumed_at)
        logprob_samples = None if settings["importance-cap"] else settings["rollout"]["logprob-samples"]
        sampler = Sampler(team, engine, work.task, settings["algorithm"] != "dr-grpo", logprob_samples)
        order = PromptOrder(prompts, settings["prompts-per-step"], settings["seed"], settings["data"]["shuffle"])
        loop = Loop(
            team,
            Rollouts(sampler, order, sampling, settings["steps"], settings["resample-tied"], settings["overlap"]),
            trainer,
            place(team, engine, trainer, model, dtype),
            evaluation_of(work, settings, sampler, folder),
            checkpoints,
            StepLog(team, folder, first_step, monitor),
        )
        if not loop.run(range(first_step, settings["steps"]), time_warning):
            return None
        if trainer:
            export_model(team.side, trainer.weights(), model, folder.export)
        team.barrier()
    if not (trainer and team.is_first):
        return {}
    memory = estimate_memory(team, settings, dtype, model)
    return summarize(folder.read_metrics(), work) | {
        **({"peak_vram_estimate_bytes": round(sum(memory.trainer().values()))} if memory else {}),
        "engine": settings["rollout"]["engine"],
        "precision": precision,
        "logp_backend": trainer.logp_backend,
        "seconds": round(time.monotonic() - started, 1),
        "checkpoint": str(folder.export),
    }
