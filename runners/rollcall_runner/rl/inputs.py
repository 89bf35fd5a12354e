"""Loads what `rl` and `sft` jobs both read: the model's files, its chat template and the checked data."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from rollcall.fit.objective_limits import checked_steps
from rollcall.spec import JobSpec
from rollcall.spec.releases import UNKNOWN
from rollcall.spec.settings import RlSettings
from rollcall_runner.models.files import fetch_model
from rollcall_runner.models.teacher import fetch_teacher
from rollcall_runner.models.view import model_view
from rollcall_runner.rollout.vllm.installed import installed_release, vllm_python
from rollcall_runner.runtime.team import Team
from rollcall_runner.tasks.chat.calls import Schemas
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.loading import load_chat, own_template
from rollcall_runner.tasks.prompt_sets import (
    PromptSets,
    Tables,
    check_held_out,
    check_problems,
    load_tables,
    prompt_sets,
)
from rollcall_runner.tasks.prompts import Prompt

_NO_TEMPLATE = {
    "rl": "There is no chat template: prompts go in as plain text.",
    "sft": "There is no chat template: each reply follows its prompt's text directly.",
}
_DROPPED = {
    "rl": "%d training prompts are longer than max-prompt-len, and are dropped.",
    "sft": "%d training rows are longer than max-prompt-len or max-response-len: dropped.",
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    model: Path
    chat: Chat
    sets: PromptSets
    steps: int
    teacher: Path | None

    @property
    def held_out(self) -> dict[str, list[Prompt]]:
        return self.sets.held_out


def load_inputs(spec: JobSpec, team: Team, private: Path, tools: Schemas | None = None) -> Inputs:
    """Loads a job's inputs on every rank. Only the first rank checks the data and downloads the models."""
    settings, project = spec.rl, Path(spec.project_dir)
    tables = _checked_tables(settings, project) if team.is_first else None
    source = team.on_first(lambda: _checked_model(spec))
    teacher = team.on_first(lambda: fetch_teacher(spec, source)) if settings.teacher and settings.steps else None
    chat = load_chat(source, settings, project, tools)
    sets = prompt_sets(tables, chat, settings) if tables else None
    team.barrier()  # the other ranks find in the cache what the first had to work out
    sets = sets or prompt_sets(load_tables(settings, project), chat, settings)
    if not chat.template:
        log.info(_NO_TEMPLATE[spec.scenario])
    if sets.dropped:
        log.warning(_DROPPED[spec.scenario], sets.dropped)
    steps = checked_steps(settings, len(sets.training))
    template, overrides = own_template(settings, project), settings.model_config.mapping
    model = model_view(source, private, template, chat.added_stop_ids, overrides)
    return Inputs(model, chat, sets, steps, teacher and _teacher_view(teacher, private / "teacher"))


def _checked_model(spec: JobSpec) -> Path:
    uses_vllm = spec.scenario == "rl" and spec.rl.rollout.engine == "vllm"
    return fetch_model(spec, installed_release(vllm_python()) if uses_vllm else UNKNOWN)


def _teacher_view(source: Path, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    return model_view(source, folder)


def _checked_tables(settings: RlSettings, project: Path) -> Tables:
    tables = load_tables(settings, project)
    check_problems(tables, settings, project)
    # `submit` has seen files, but maybe not the Hub.
    if not all(table.is_local for table in (*tables.training, *tables.held_out)):
        check_held_out(tables, settings)
    return tables
