"""Loads a job's training and held-out prompts, and checks them alike before the queue and as the job starts."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from rollcall.fit.user_modules import environment_may_score
from rollcall.spec import UserError
from rollcall.spec.settings import RlSettings
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.prompts import Prompt, tokenize
from rollcall_runner.tasks.rewards.built_in import BUILT_IN

_MOST_DROPPED = 0.01


@dataclass(frozen=True)
class PromptSets:
    training: list[Prompt]
    held_out: list[Prompt]
    dropped: int  # training prompts that are too long
    trained_problems: int  # held-out problems that are trained on too


def check_problems(sets: list[list[Problem]], settings: RlSettings, project: Path) -> None:
    """Runs the checks that need no tokenizer. `sets` holds the training problems, then any held-out ones."""
    training, held_out = _parted(sets, settings)
    environment = settings.environment and settings.environment.class_
    reward = None if environment and environment_may_score(environment, project) else settings.reward
    check_answers(training, reward)
    check_answers(held_out, settings.eval.reward or reward)


def check_held_out(sets: list[list[Problem]], settings: RlSettings) -> None:
    training, held_out = _parted(sets, settings)
    if not settings.eval.trained_problems and (shared := _shared(training, held_out)):
        first, copy = shared[0]
        raise UserError(
            f"{len(shared)} of {len(held_out)} held-out problems are trained on too; the first, {first.place}, is "
            f"{copy.place}. Give `eval.data` other rows or another `split`; or set `eval.trained-problems` to `drop` "
            "them from training, or to `allow` them."
        )


def check_answers(problems: list[Problem], reward: str | None) -> None:
    for problem in problems if reward in BUILT_IN else ():
        BUILT_IN[str(reward)].right_answers(problem)


def prompt_sets(sets: list[list[Problem]], chat: Chat, settings: RlSettings) -> PromptSets:
    if unknown := [token for token in settings.stop_token_ids if chat.fault_of([token])]:
        raise UserError(f"the model has no token with the id {unknown[0]}. Correct `stop-token-ids`.")
    problems, held_out_problems = _parted(sets, settings)
    prompts, held_out = tokenize(problems, chat), tokenize(held_out_problems, chat)
    shared, limit = _shared(problems, held_out_problems), settings.max_prompt_len
    if settings.eval.trained_problems == "drop":
        keys, shared = {_key(problem) for problem, _ in shared}, []
        if not (prompts := [prompt for prompt in prompts if _key(prompt.problem) not in keys]):
            raise UserError("every training problem is held out too, so none is left. Give `eval.data` other rows.")
    if long := [prompt for prompt in held_out if len(prompt.ids) > limit]:
        raise _too_long(long, f"{len(held_out)} held-out", limit, "since a score must cover them all")
    long = [prompt for prompt in prompts if len(prompt.ids) > limit]
    if len(long) == len(prompts):
        raise _too_long(long, f"{len(prompts)} training", limit, "or nothing is left to train on")
    if len(long) > _MOST_DROPPED * len(prompts) and settings.data.long_prompts != "drop":
        raise _too_long(long, f"{len(prompts)} training", limit, "or set `data.long-prompts: drop` to train without")
    return PromptSets([prompt for prompt in prompts if len(prompt.ids) <= limit], held_out, len(long), len(shared))


def _parted(sets: list[list[Problem]], settings: RlSettings) -> tuple[list[Problem], list[Problem]]:
    return sets[0], sets[1][: settings.eval.max_prompts] if len(sets) > 1 else []


def _too_long(long: list[Prompt], among: str, limit: int, alternative: str) -> UserError:
    longest = max(long, key=lambda prompt: len(prompt.ids))
    return UserError(
        f"{len(long)} of {among} prompts are longer than max-prompt-len {limit}; the longest, "
        f"{longest.problem.place}, has {len(longest.ids)} tokens. Set `max-prompt-len: {len(longest.ids)}`, "
        f"{alternative}."
    )


def _shared(training: list[Problem], held_out: list[Problem]) -> list[tuple[Problem, Problem]]:
    """Returns each held-out problem that is trained on, with its first copy among the training problems."""
    copies: dict[str, Problem | None] = dict.fromkeys(map(_key, held_out))
    for problem in training if copies else ():
        if copies.get(key := _key(problem), problem) is None:
            copies[key] = problem
    return [(problem, copy) for problem in held_out if (copy := copies[_key(problem)])]


def _key(problem: Problem) -> str:
    """Returns a problem's key in any file: 4, 4.0 and "4" are one answer, and spaces at the ends do not count."""
    turns = [message | {"content": message["content"].strip()} for message in problem.messages]
    return json.dumps([turns, problem.spellings[-1:] or problem.answer], sort_keys=True, default=str)
