"""Loads what an `rl` job learns from: its model's files, its prompts, and how replies are sampled and scored."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rollcall.spec import JobSpec
from rollcall.spec.algorithms import ALGORITHMS
from rollcall.spec.settings import RlEval, RlSettings
from rollcall_runner.models.files import fetch_model
from rollcall_runner.models.view import model_view
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rollout.engine import Sampling
from rollcall_runner.runtime.team import Team
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.loading import load_chat, own_template
from rollcall_runner.tasks.data.dataset import Problem, data_sources, load_problems, local_file
from rollcall_runner.tasks.environments import load_environment
from rollcall_runner.tasks.prompt_sets import check_held_out, check_problems, prompt_sets
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.rewards.scoring import Scorer
from rollcall_runner.tasks.tools import load_tools

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    model: Path
    prompts: list[Prompt]
    task: Task
    held_out: list[Prompt]
    eval_task: Task
    dropped_prompts: int
    trained_problems: int


def prepare_workload(spec: JobSpec, team: Team, private: Path, cleanup: ExitStack) -> Workload:
    settings, project = spec.rl, Path(spec.project_dir)
    scorer, eval_reward = cleanup.enter_context(Scorer(settings, project)), settings.eval.reward
    environment = load_environment(settings.environment, project) if settings.environment else None
    tools = load_tools(settings.tools, settings.tool_calls, project) if settings.tools else None
    problems = _checked_problems(settings, project) if team.is_first else []
    source = team.on_first(lambda: fetch_model(spec))
    chat = load_chat(source, settings, project, tools.schemas if tools else None)
    sets = team.on_first(lambda: prompt_sets(problems, chat, settings))
    if not chat.template:
        log.info("There is no chat template: prompts go in as plain text.")
    if sets.dropped:
        log.warning("%d training prompts are longer than max-prompt-len, and are dropped.", sets.dropped)
    task = Task(
        chat,
        _sampling(spec, settings, chat),
        scorer,
        settings.on_failure,
        environment,
        standardises=ALGORITHMS[settings.algorithm].standardises,
        logprob_samples=None if settings.importance_cap else settings.rollout.logprob_samples,
        tools=tools,
    )
    eval_task = replace(task, sampling=_sampling(spec, settings.eval, chat), logprob_samples=0)
    return Workload(
        model_view(source, private, own_template(settings, project), chat.added_stop_ids),
        sets.training,
        task,
        sets.held_out,
        replace(eval_task, scorer=scorer.using(eval_reward), environment_scores=False) if eval_reward else eval_task,
        sets.dropped,
        sets.trained_problems,
    )


def _checked_problems(settings: RlSettings, project: Path) -> list[list[Problem]]:
    sources = data_sources(settings.mapping)
    problems = [load_problems(source, project) for source in sources]
    check_problems(problems, settings, project)
    if not all(local_file(source, project) for source in sources):  # `submit` has seen files, but maybe not the Hub
        check_held_out(problems, settings)
    return problems


def _sampling(spec: JobSpec, own: RlSettings | RlEval, chat: Chat) -> Sampling:
    """Builds the sampling parameters. `own` holds the settings in which training and evaluation differ."""
    settings, bad_words = spec.rl, list(own.bad_words or ())
    return Sampling(
        own.samples_per_prompt,
        settings.max_response_len,
        own.temperature,
        own.top_p or 1.0,
        own.top_k or 0,
        sorted({*chat.stop_ids, *settings.stop_token_ids}),
        bad_words,
        chat.bad_word_ids(bad_words),
        settings.rollout.cache_salt or spec.id,
    )
