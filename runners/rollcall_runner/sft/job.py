"""Builds the parts of an `sft` job from its spec, and runs the loop."""

from __future__ import annotations

import logging
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.eval_sets import loss_metric
from rollcall.spec.windows import level_window
from rollcall_runner.rl.loop import Loop
from rollcall_runner.rl.progress import Progress
from rollcall_runner.rl.start import as_inherited, find_start, with_start_model
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rollout.start import estimate_memory
from rollcall_runner.runtime.hardware import DTYPES, avoid_fragmentation, usable_precision
from rollcall_runner.runtime.interrupts import TimeWarning
from rollcall_runner.runtime.team import Team
from rollcall_runner.sft.evaluation import HeldOutLoss
from rollcall_runner.sft.stream import TrainerAlone, WrittenStream
from rollcall_runner.sft.trainer import SupervisedTrainer
from rollcall_runner.sft.workload import prepare_workload
from rollcall_runner.tasks.prompt_sets import PromptSets
from rollcall_runner.telemetry.monitor import Monitor
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.export import export_trained

log = logging.getLogger(__name__)


def run_sft(
    spec: JobSpec, folder: RunFolder, team: Team, private: Path, time_warning: TimeWarning
) -> dict[str, Any] | None:
    """Runs an `sft` job and returns its summary, or None if it saved and stopped on request."""
    started = time.monotonic()
    start, parent = find_start(spec, folder, team)
    precision = start.precision if start else team.on_first(lambda: usable_precision(spec.precision, team.device))
    work = prepare_workload(with_start_model(spec, folder), team, private)
    spec = replace(spec, settings=spec.settings | {"steps": work.steps})  # `epochs` leaves them to the data
    settings, rung, rows = spec.rl, spec.provenance.get("rung"), work.sets.training
    if start and parent:
        start = as_inherited(start, parent, work)
    log.info("%d rows in %d steps; model %s on %d × %s", len(rows), work.steps, spec.model, team.size, team.device.type)
    with ExitStack() as cleanup:
        step_log = StepLog(team, folder, start, Monitor(spec, folder, team.is_first, cleanup))
        if parent and not parent.keeps_evaluations:
            step_log.drop_evaluations()
        checkpoints = Checkpoints(
            folder.checkpoints, settings.save_interval, precision, settings.save_minutes, settings.keep_checkpoints
        )
        avoid_fragmentation(team.device)
        trainer, placement = SupervisedTrainer(team, work.model, DTYPES[precision], settings), TrainerAlone()
        if start:
            checkpoints.restore(trainer, start)
        resumed = (start.steps_done, start.evaluated, start.stream) if start else ()
        progress = Progress(team, trainer, placement, checkpoints, step_log, time_warning, *resumed)
        log.info("Training from step %d; log-probs by %s", progress.steps_done + 1, trainer.logp_backend)
        stream = WrittenStream(rows, work.chat, settings, progress.stream_state, team.is_first)
        evaluation = HeldOutLoss(trainer, work.sets.held_out, work.chat, settings, rung)
        if not Loop(settings, stream, placement, evaluation, progress, step_log, rung).run():
            return None
        export_trained(trainer, work.model, spec, folder)
    team.barrier()
    if not team.is_first:
        return {}
    memory = estimate_memory(team, settings, DTYPES[precision], work.model)
    return _summary(step_log.close(), work.sets) | {
        **({"peak_vram_estimate_bytes": round(sum(memory.trainer().values()))} if memory else {}),
        "precision": precision,
        "seconds": round(time.monotonic() - started, 1),
        "logp_backend": trainer.logp_backend,
        "checkpoint": str(folder.export),
    }


def _summary(rows: list[dict[str, Any]], sets: PromptSets) -> dict[str, Any]:
    losses, window = [row["train/loss"] for row in rows], level_window(len(rows))
    figures = {
        "steps": len(rows),
        "loss_first": statistics.fmean(losses[:window]),
        "loss_last": statistics.fmean(losses[-window:]),
        "eval_loss_first": rows[0].get(loss_metric("", "eval_initial")),
        "eval_loss_last": rows[-1].get(loss_metric()),
        **{loss_metric(name): rows[-1].get(loss_metric(name)) for name in sets.held_out if name},
        "fallbacks": rows[-1]["train/rl_kernel_fallback_count"],
        "dropped_prompts": sets.dropped or None,
        "eval_trained_problems": sets.trained_problems or None,
    }
    return {name: value for name, value in figures.items() if value is not None}
