"""Builds the parts of an `sft` job from its spec, and runs the loop."""

from __future__ import annotations

import logging
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.eval_sets import loss_metric
from rollcall.spec.windows import level_window
from rollcall_runner.rl.inputs import load_inputs
from rollcall_runner.rl.loop import Loop
from rollcall_runner.rl.set_up import SetUp
from rollcall_runner.rl.start import with_start_model
from rollcall_runner.runtime.hardware import avoid_fragmentation
from rollcall_runner.runtime.interrupts import TimeWarning
from rollcall_runner.runtime.team import Team
from rollcall_runner.sft.evaluation import HeldOutLoss
from rollcall_runner.sft.stream import TrainerAlone, WrittenStream
from rollcall_runner.sft.trainer import SupervisedTrainer
from rollcall_runner.tasks.prompt_sets import PromptSets
from rollcall_runner.telemetry.monitor import Monitor
from rollcall_runner.training.export import export_trained

log = logging.getLogger(__name__)


def run_sft(
    spec: JobSpec, folder: RunFolder, team: Team, private: Path, time_warning: TimeWarning
) -> dict[str, Any] | None:
    """Runs an `sft` job and returns its summary, or None if it saved and stopped on request."""
    set_up = SetUp(spec, folder, team)
    work = load_inputs(with_start_model(spec, folder), team, private)
    spec = set_up.fit_to(spec, work)
    settings, rung, rows = spec.rl, spec.provenance.get("rung"), work.sets.training
    log.info("%d rows in %d steps; model %s on %d × %s", len(rows), work.steps, spec.model, team.size, team.device.type)
    with ExitStack() as cleanup:
        step_log = set_up.step_log(Monitor(spec, folder, team.is_first, cleanup))
        checkpoints = set_up.checkpoints(settings, work.model)
        avoid_fragmentation(team.device)
        trainer, placement = SupervisedTrainer(team, work.model, set_up.dtype, settings), TrainerAlone()
        if set_up.start:
            checkpoints.restore(trainer, set_up.start)
        progress = set_up.progress(trainer, placement, checkpoints, step_log, time_warning)
        log.info("Training from step %d; log-probs by %s", progress.steps_done + 1, trainer.logp_backend)
        stream = WrittenStream(rows, work.chat, settings, progress.stream_state, team.is_first)
        evaluation = HeldOutLoss(trainer, work.sets.held_out, work.chat, settings, rung)
        if not Loop(settings, stream, placement, evaluation, progress, step_log, rung).run():
            return None
        export_trained(trainer, work.model, spec, folder)
    team.barrier()
    if not team.is_first:
        return {}
    return _summary(step_log.close(), work.sets) | set_up.how_it_trained(trainer, settings, work.model)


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
