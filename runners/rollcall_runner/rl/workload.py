"""Loads what an `rl` job learns from: its model's files, its prompts, and how replies are sampled and scored."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rollcall.fit.objective_limits import checked_steps
from rollcall.spec import JobSpec
from rollcall.spec.algorithms import Objective
from rollcall.spec.eval_sets import eval_sets, lengths_of
from rollcall.spec.releases import UNKNOWN
from rollcall.spec.settings import RlEval, RlSettings
from rollcall_runner.models.files import fetch_model
from rollcall_runner.models.teacher import fetch_teacher
from rollcall_runner.models.view import model_view
from rollcall_runner.rl.advantages import Comparison
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.evaluation import HeldOutSet
from rollcall_runner.rollout.engine import Sampling
from rollcall_runner.rollout.vllm.installed import installed_release, vllm_python
from rollcall_runner.runtime.team import Team
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.loading import load_chat, own_template
from rollcall_runner.tasks.environments import load_environment
from rollcall_runner.tasks.prompt_sets import Tables, check_held_out, check_problems, load_tables, prompt_sets
from rollcall_runner.tasks.prompts import TrainingPrompts
from rollcall_runner.tasks.rewards.scoring import Scorer
from rollcall_runner.tasks.tools import load_tools
from rollcall_runner.tasks.user_code import import_named
from rollcall_runner.training.own_loss import asks_for, try_own_loss

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    model: Path
    prompts: TrainingPrompts
    steps: int
    task: Task
    held_out: dict[str, HeldOutSet]
    dropped_prompts: int
    trained_problems: int
    teacher: Path | None = None


def _checked_model(spec: JobSpec) -> Path:
    return fetch_model(spec, installed_release(vllm_python()) if spec.rl.rollout.engine == "vllm" else UNKNOWN)


def prepare_workload(spec: JobSpec, team: Team, private: Path, cleanup: ExitStack) -> Workload:
    settings, project = spec.rl, Path(spec.project_dir)
    scorer = cleanup.enter_context(Scorer(settings, project))
    environment = load_environment(settings.environment, project) if settings.environment else None
    tools = load_tools(settings.tools, settings.tool_calls, project) if settings.tools else None
    objective = Objective.of(settings)
    if settings.loss:
        import_named("loss", "function", settings.loss, project)
        try_own_loss(objective, team.device)
    tables = checked_tables(settings, project) if team.is_first else None
    source = team.on_first(lambda: _checked_model(spec))
    teacher = team.on_first(lambda: fetch_teacher(spec, source)) if settings.teacher and settings.steps else None
    chat = load_chat(source, settings, project, tools.schemas if tools else None)
    sets = prompt_sets(tables, chat, settings) if tables else None
    team.barrier()  # the other ranks find in the cache what the first had to work out
    sets = sets or prompt_sets(load_tables(settings, project), chat, settings)
    if not chat.template:
        log.info("There is no chat template: prompts go in as plain text.")
    if sets.dropped:
        log.warning("%d training prompts are longer than max-prompt-len, and are dropped.", sets.dropped)
    steps = checked_steps(settings, len(sets.training))
    needs_all_logprobs = objective.correction or asks_for(objective, "rollout_logprobs")
    task = Task(
        chat,
        _sampling(spec, settings, chat, settings.max_response_len),
        scorer,
        settings.on_failure,
        environment,
        comparison=Comparison.of(settings),
        logprob_samples=None if needs_all_logprobs else settings.rollout.logprob_samples,
        tools=tools,
    )
    held_out = {
        name: HeldOutSet(sets.held_out[name], _eval_task(spec, own, task), own.pass_at or ())
        for name, own in eval_sets(settings).items()
    }
    return Workload(
        model_view(
            source, private, own_template(settings, project), chat.added_stop_ids, settings.model_config.mapping
        ),
        sets.training,
        steps,
        task,
        held_out,
        sets.dropped,
        sets.trained_problems,
        teacher and _teacher_view(teacher, private / "teacher"),
    )


def _teacher_view(source: Path, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    return model_view(source, folder)


def checked_tables(settings: RlSettings, project: Path) -> Tables:
    tables = load_tables(settings, project)
    check_problems(tables, settings, project)
    # `submit` has seen files, but maybe not the Hub.
    if not all(table.is_local for table in (*tables.training, *tables.held_out)):
        check_held_out(tables, settings)
    return tables


def _eval_task(spec: JobSpec, own: RlEval, training: Task) -> Task:
    _, longest_reply = lengths_of(own, spec.rl)
    task = replace(training, sampling=_sampling(spec, own, training.chat, longest_reply), logprob_samples=0)
    task = replace(task, comparison=Comparison(task.comparison.advantage))  # its reward may have other parts
    return replace(task, scorer=task.scorer.using(own.reward), environment_scores=False) if own.reward else task


def _sampling(spec: JobSpec, own: RlSettings | RlEval, chat: Chat, max_response_len: int) -> Sampling:
    """Builds the sampling parameters. `own` holds the settings in which training and evaluation differ."""
    settings, bad_words = spec.rl, list(own.bad_words or ())
    return Sampling(
        own.samples_per_prompt,
        max_response_len,
        own.temperature,
        own.top_p or 1.0,
        own.top_k or 0,
        sorted({*chat.stop_ids, *settings.stop_token_ids}),
        bad_words,
        chat.bad_word_ids(bad_words),
        settings.rollout.cache_salt or spec.id,
    )
