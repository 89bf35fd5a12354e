"""Loads what an `sft` job learns from: its model's files and its rows."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from rollcall.fit.objective_limits import checked_steps
from rollcall.spec import JobSpec
from rollcall_runner.models.files import fetch_model
from rollcall_runner.models.view import model_view
from rollcall_runner.rl.workload import checked_tables
from rollcall_runner.runtime.team import Team
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.loading import load_chat, own_template
from rollcall_runner.tasks.prompt_sets import PromptSets, load_tables, prompt_sets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    model: Path
    chat: Chat
    sets: PromptSets
    steps: int

    @property
    def held_out(self) -> object:
        return self.sets.held_out


def prepare_workload(spec: JobSpec, team: Team, private: Path) -> Workload:
    settings, project = spec.rl, Path(spec.project_dir)
    tables = checked_tables(settings, project) if team.is_first else None
    source = team.on_first(lambda: fetch_model(spec))
    chat = load_chat(source, settings, project)
    sets = prompt_sets(tables, chat, settings) if tables else None
    team.barrier()  # the other ranks find in the cache what the first had to work out
    sets = sets or prompt_sets(load_tables(settings, project), chat, settings)
    if not chat.template:
        log.info("There is no chat template: each reply follows its prompt's text directly.")
    if sets.dropped:
        log.warning("%d training rows are longer than max-prompt-len or max-response-len: dropped.", sets.dropped)
    template, overrides = own_template(settings, project), settings.model_config.mapping
    model = model_view(source, private, template, chat.added_stop_ids, overrides)
    return Workload(model, chat, sets, checked_steps(settings, len(sets.training)))
