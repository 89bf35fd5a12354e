"""What an `rl` job learns from: its model's files, its prompts, and how replies are drawn and scored."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rollcall.spec import JobSpec, UserError
from rollcall_runner.model_files import fetch_model
from rollcall_runner.rl.chat import Chat
from rollcall_runner.rl.dataset import data_sources, load_problems
from rollcall_runner.rl.environments import load_environment
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.prompts import Prompt, tokenize
from rollcall_runner.rl.rewards import load_reward
from rollcall_runner.rollout.engine import Sampling, stop_token_ids
from rollcall_runner.settings import pick
from rollcall_runner.team import Team


@dataclass(frozen=True)
class Workload:
    model: Path
    prompts: list[Prompt]
    held_out: list[Prompt]
    task: Task
    sampling: Sampling


def prepare_workload(spec: JobSpec, team: Team) -> Workload:
    settings, project = spec.settings, Path(spec.project_dir)
    reward = load_reward(settings["reward"], project)
    environment = load_environment(settings["environment"], project) if "environment" in settings else None
    problems = team.on_first(lambda: [load_problems(source, project) for source in data_sources(settings)])
    model = team.on_first(lambda: fetch_model(spec))
    tokenizer = _tokenizer(model)
    prompts, *held_out = team.on_first(lambda: [tokenize(p, tokenizer, settings["max-prompt-len"]) for p in problems])
    task = Task(Chat(tokenizer), reward, settings["reward-timeout"], settings["on-failure"], environment)
    return Workload(model, prompts, held_out[0] if held_out else [], task, _sampling(spec, model, task.chat))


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
