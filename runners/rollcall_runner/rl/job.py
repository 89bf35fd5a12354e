"""Builds the parts of an `rl` job from its spec, cheapest and likeliest to be wrong first, and runs the loop."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rollcall.fit.dynamo_limits import DYNAMO
from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.kernel_check.fixed_samples import try_both_paths
from rollcall_runner.kernel_check.warm_up import warm_up
from rollcall_runner.rl.evaluation import Evaluation
from rollcall_runner.rl.loop import Loop
from rollcall_runner.rl.producer import Producer
from rollcall_runner.rl.sample_files import SampleFiles
from rollcall_runner.rl.set_up import SetUp
from rollcall_runner.rl.start import with_start_model
from rollcall_runner.rl.stream import SampleStream
from rollcall_runner.rl.summary import summarize, summarize_evaluation
from rollcall_runner.rl.transcripts import read_transcripts
from rollcall_runner.rl.workload import prepare_workload
from rollcall_runner.rollout.dynamo.engine import start_dynamo
from rollcall_runner.rollout.engine import Engine
from rollcall_runner.rollout.start import Folders, Serving, may_warm_up, place, start_engine
from rollcall_runner.rollout.vllm.routed_engine import RoutedEngine
from rollcall_runner.rollout.vllm.standby import Standby
from rollcall_runner.runtime.compile_cache import keep_compiled
from rollcall_runner.runtime.hardware import avoid_fragmentation
from rollcall_runner.runtime.interrupts import TimeWarning
from rollcall_runner.runtime.team import Team
from rollcall_runner.telemetry.monitor import Monitor
from rollcall_runner.training.export import export_trained
from rollcall_runner.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_rl(
    spec: JobSpec, folder: RunFolder, team: Team, private: Path, time_warning: TimeWarning, standby: Standby | None
) -> dict[str, Any] | None:
    """Runs an `rl` job and returns its summary, or None if it saved and stopped on request."""
    with ExitStack() as at_exit:
        return _run(spec, folder, team, private, time_warning, standby, at_exit)


def _run(
    spec: JobSpec,
    folder: RunFolder,
    team: Team,
    private: Path,
    time_warning: TimeWarning,
    standby: Standby | None,
    at_exit: ExitStack,
) -> dict[str, Any] | None:
    set_up = SetUp(spec, folder, team)
    with ExitStack() as cleanup:
        work = prepare_workload(with_start_model(spec, folder), team, private, cleanup)
        spec = set_up.fit_to(spec, work)
        model, prompts, settings, start, dtype = work.model, work.prompts, spec.rl, set_up.start, set_up.dtype
        steps_done, engine_name = start.steps_done if start else 0, {"engine": settings.rollout.engine}
        only_exports = bool(start and start.evaluated and steps_done >= settings.steps)
        log.info("%d prompts; model %s on %d × %s", len(prompts), spec.model, team.size, team.device.type)
        if settings.epochs:
            log.info("With `epochs: %g`, the job has %d steps.", settings.epochs, settings.steps)
        monitor = Monitor(spec, folder, team.is_first, cleanup, at_exit)
        if work.teacher:  # the trainer and the estimate read it from its folder
            spec = replace(spec, settings=spec.settings | {"teacher": str(work.teacher)})
            settings = spec.rl
        samples = SampleFiles(folder, "step", lambda sample: prompts.without_ids(sample.prompt_index))
        step_log = set_up.step_log(monitor, samples)
        folders = Folders(model, folder.logs, private)
        serving = Serving(standby, work.samplings)
        engine = None if only_exports else _start_engine(spec, team, dtype, folders, serving, monitor, cleanup)
        if engine and engine.drives:
            work.task.scorer.start(work.steps)
        if not settings.steps:
            scores = _evaluate(Evaluation(Producer(team, engine, cleanup), work.held_out, settings, folder), team)
            return summarize_evaluation(scores, work) | engine_name | set_up.how_it_ran() if team.is_first else {}
        checkpoints, trainer = set_up.checkpoints(settings, model), None
        if team.trains:
            avoid_fragmentation(team.device)
            trainer = Trainer(team.side, model, dtype, settings)
            if settings.fixed_samples and (set_up.parent or not start):
                try_both_paths(trainer, prompts, work.task.chat.tokenizer, settings, folder)
            elif not only_exports and may_warm_up(team, settings, engine):
                warm_up(trainer, prompts)
            if start:
                checkpoints.restore(trainer, start)
        if not only_exports:
            if trainer:
                log.info("Training from step %d; log-probs by %s", steps_done + 1, trainer.logp_backend)
            producer, placement = Producer(team, engine, cleanup), place(team, engine, trainer, model, dtype)
            progress = set_up.progress(trainer, placement, checkpoints, step_log, time_warning)
            ahead = read_transcripts(start.path) if start and producer.connection else {}
            stream = SampleStream(producer, prompts, work.task, settings, progress.stream_state | ahead)
            rung = spec.provenance.get("rung")
            evaluation = Evaluation(producer, work.held_out, settings, folder, rung)
            if not Loop(settings, stream, placement, evaluation, progress, step_log, rung).run():
                return None
    keep_compiled()  # a job that only exports has made no step
    if trainer:
        export_trained(trainer, model, spec, folder)
    team.barrier()
    if not (trainer and team.is_first):
        return {}
    rows = step_log.close()
    lost = settings.steps - len(rows)  # only after a checkpoint of version 1, which has no rows of its own
    figures = {"steps": settings.steps, "steps_without_metrics": lost} if lost else summarize(rows, work)
    return figures | engine_name | set_up.how_it_trained(trainer, settings, model)


def _evaluate(evaluation: Evaluation, team: Team) -> dict[str, float]:
    """Scores the weights that the engine loaded as it started."""
    scores = evaluation.after(-1)
    team.barrier()  # no rank stops its engine while another still generates
    keep_compiled()
    return scores


def _start_engine(
    spec: JobSpec,
    team: Team,
    dtype: torch.dtype,
    folders: Folders,
    serving: Serving,
    monitor: Monitor,
    cleanup: ExitStack,
) -> Engine | None:
    start = start_dynamo if spec.framework == DYNAMO else start_engine
    engine = start(team, spec.rl, dtype, folders, cleanup, serving)
    if engine:
        monitor.show_engine(engine.address, team.side.rank // engine.ranks)
    if isinstance(engine, RoutedEngine) and engine.router:
        monitor.show_router(engine.router.metrics_url)
    return engine
