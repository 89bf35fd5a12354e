"""Finds doomed jobs on the login node: a JSON list of job specs on stdin, a JSON list of messages on stdout.

The same code judges a job when it starts, so the two cannot disagree. Nothing here imports torch. With
`--installed`, it also looks for the packages and GPUs that they need.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollcall.fit.data_limits import data_refusals
from rollcall.fit.limits import unsupported_job
from rollcall.fit.objective_limits import checked_steps
from rollcall.fit.user_loss import check_loss
from rollcall.fit.user_modules import check_environment, from_disk
from rollcall.fit.user_rewards import check_rewards, signatures_of
from rollcall.spec import JobSpec, UserError
from rollcall.spec.lookup import reward_names
from rollcall.spec.settings import SettingKey
from rollcall_runner.bench.script_check import check_script
from rollcall_runner.bench.sessions import as_sessions, session_prompts
from rollcall_runner.models.files import SMALL_FILES, check_model, local_model
from rollcall_runner.models.hub import NotAtHand, download_model
from rollcall_runner.models.teacher import fetch_teacher
from rollcall_runner.needs import unmet_needs
from rollcall_runner.runtime.without_torch import without_torch
from rollcall_runner.tasks.chat.loading import load_chat, own_template
from rollcall_runner.tasks.chat.tool_schemas import schemas_from_source
from rollcall_runner.tasks.data.dataset import Problem, load_problems
from rollcall_runner.tasks.data.sources import DataSource
from rollcall_runner.tasks.prompt_sets import check_answers, check_held_out, check_problems, load_tables, prompt_sets

# A sweep's jobs mostly differ in other settings than these, and then share one reading of their data and model.
_TASK_SETTINGS: tuple[SettingKey, ...] = (
    *("data", "eval", "reward", "environment", "chat-template", "chat-template-kwargs", "max-prompt-len"),
    *("tools", "stop-token-ids", "rows-per-session", "sessions", "max-response-len", "rewards", "reward-args"),
)
_MODEL_SETTINGS: tuple[SettingKey, ...] = (
    *("tp", "pp", "cp", "ep", "rollout-tp", "routing-replay", "max-prompt-len", "max-response-len", "isl", "osl"),
    *("dp-attn", "model-revision", "eval", "model-config"),
)
_OF_SCHEDULE: tuple[SettingKey, ...] = ("epochs", "steps", "prompts-per-step", "lr-schedule")
_task_complaints: dict[str, str | None] = {}


def problems(spec: JobSpec) -> Iterator[str]:
    project = Path(spec.project_dir)
    found: list[str | None] = [*unsupported_job(spec)]
    modules = [_complaint(_check_rewards, spec)]
    if environment := spec.setting("environment.class"):
        modules.append(
            _complaint(check_environment, environment, project, from_disk, spec.setting("environment.args") or {})
        )
    if tools := spec.setting("tools"):
        modules.append(_complaint(schemas_from_source, tools, project))
    if spec.setting("loss"):
        modules.append(_complaint(check_loss, spec.rl, project))
    if spec.setting("script"):
        found.append(_complaint(check_script, spec))
    else:
        found.append(_complaint(checked_model, spec) or _complaint(_check_teacher, spec))
    if spec.setting("data") and not any(modules) and not _has_unsound_data(spec):
        if (key := task_key(spec)) not in _task_complaints:
            _task_complaints[key] = _complaint(_check_task, spec)
        found.append(_task_complaints[key])
    yield from (f"{spec.origin or spec.key}: {problem}" for problem in dict.fromkeys(found + modules) if problem)


def task_key(spec: JobSpec) -> str:
    task = [spec.scenario, spec.model, spec.model_revision, spec.project_dir, *map(spec.setting, _TASK_SETTINGS)]
    if spec.setting("epochs") and spec.setting("lr-schedule.steps"):  # the data decides whether the schedule lasts
        task += map(spec.setting, _OF_SCHEDULE)
    return json.dumps(task)


def _has_unsound_data(spec: JobSpec) -> bool:
    return spec.is_training and any(data_refusals(spec.rl))


def _complaint(check: Callable[..., Any], *arguments: object) -> str | None:
    try:
        check(*arguments)
    except UserError as error:
        return str(error)
    return None


def _check_rewards(spec: JobSpec) -> None:
    signatures = signatures_of(reward_names(spec.settings), Path(spec.project_dir))
    check_rewards(signatures, spec.setting("reward-args") or {})


def _check_task(spec: JobSpec) -> None:
    """Checks a job's data and prompts. A Hub data set that cannot be fetched here is checked as the job starts."""
    project = Path(spec.project_dir)
    if spec.scenario == "replay":
        with contextlib.suppress(NotAtHand):
            _check_sessions(spec, load_problems(DataSource.of(spec.replay.data.mapping), project))
        return
    own_template(spec.rl, project)
    tables = load_tables(spec.rl, project, only_at_hand=True)
    check_problems(tables, spec.rl, project)
    check_held_out(tables, spec.rl)
    if any(tables) and (model := checked_model(spec)):
        sets = prompt_sets(tables, load_chat(model, spec.rl, project), spec.rl)
        checked_steps(spec.rl, len(sets.training))


def _check_sessions(spec: JobSpec, rows: list[Problem]) -> None:
    settings = spec.replay
    sessions = as_sessions(rows, settings)
    scored = [turn for session in sessions for turn in session if turn.answer is not None]
    check_answers(scored, [settings.reward], Path(spec.project_dir))
    if model := checked_model(spec):
        session_prompts(sessions, model, load_chat(model), settings.max_response_len)


_checked_models: dict[str, Path | None] = {}
_checked_teachers: set[tuple[str, str]] = set()


def checked_model(spec: JobSpec) -> Path | None:
    """Checks the model and returns its folder. For one on the Hub, it fetches the config and the tokenizer."""
    if (key := _model_key(spec)) not in _checked_models:
        folder = local_model(spec)
        if folder:
            check_model(spec, folder)
        elif folder := _small_files(spec):
            check_model(spec, folder, with_weights=False)
        _checked_models[key] = folder
    return _checked_models[key]


def _model_key(spec: JobSpec) -> str:
    return json.dumps(
        [spec.scenario, spec.model, spec.model_revision, spec.project_dir, *map(spec.setting, _MODEL_SETTINGS)]
    )


def _check_teacher(spec: JobSpec) -> None:
    key = (spec.setting("teacher"), _model_key(spec))
    if key[0] and key not in _checked_teachers and (model := checked_model(spec)):
        with contextlib.suppress(NotAtHand):
            fetch_teacher(spec, model, with_weights=False)
        _checked_teachers.add(key)


def _small_files(spec: JobSpec) -> Path | None:
    with contextlib.suppress(NotAtHand):  # the `hub` rule speaks of a model that cannot be had
        folder = download_model(spec, SMALL_FILES)
        return folder if (folder / "tokenizer.json").exists() and (folder / "config.json").exists() else None
    return None


def main() -> None:
    specs = [JobSpec(**fields) for fields in json.load(sys.stdin)]
    to_queue = specs if "--installed" in sys.argv else []
    needs = [f"{spec.origin or spec.key}: {need}" for spec in to_queue for need in unmet_needs(spec)]
    with without_torch():
        found = [problem for spec in specs for problem in problems(spec)]
    print(json.dumps(list(dict.fromkeys(found + needs))))


if __name__ == "__main__":
    main()
