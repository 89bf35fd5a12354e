"""Loads a job's training and held-out prompts, and checks them alike before the queue and as the job starts."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollcall.fit.user_modules import environment_may_score
from rollcall.fit.user_rewards import environment_needs_answer, needs_answer, signatures_of
from rollcall.spec import UserError
from rollcall.spec.eval_sets import eval_sets, key_of, lengths_of
from rollcall.spec.settings import RlSettings
from rollcall_runner.models.hub import NotAtHand
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.data.progress import with_bar
from rollcall_runner.tasks.data.sources import DataSource, held_out_sources, training_sources
from rollcall_runner.tasks.data.table import Table
from rollcall_runner.tasks.prompts import Prompt, SourcePrompts, TrainingPrompts, prompt_lengths, tokenize
from rollcall_runner.tasks.responses import response_lengths, response_to
from rollcall_runner.tasks.rewards.row_checks import row_check

_MOST_DROPPED = 0.01


class Tables(NamedTuple):
    training: list[Table]
    held_out: list[Table]


class _Limit(NamedTuple):
    setting: str
    most: int
    lengths: np.ndarray  # of each row
    part: str = "prompts"

    @property
    def is_exceeded(self) -> np.ndarray:
        return self.lengths > self.most

    def cause(self, kind: str, longest: Problem) -> str:
        return (
            f"{self.is_exceeded.sum()} of {len(self.lengths)} {kind} {self.part} are longer than {self.setting} "
            f"{self.most}; the longest, {longest.place}, has {self.lengths.max()} tokens."
        )


@dataclass(frozen=True)
class PromptSets:
    training: TrainingPrompts
    held_out: dict[str, list[Prompt]]  # by the set's name
    dropped: int  # training prompts that are too long
    trained_problems: int  # held-out problems that are trained on too


def load_tables(settings: RlSettings, project: Path, only_at_hand: bool = False) -> Tables:
    """Opens the training and held-out data. With `only_at_hand`, it omits Hub data sets that cannot be fetched here."""
    is_read = bool(settings.environment and environment_needs_answer(settings.environment.class_, project))

    def opened(sources: list[DataSource]) -> list[Table]:
        tables = []
        for source in sources:
            rewards = _rewards_of(source, settings, project)
            try:
                tables.append(Table(source, project, is_read or needs_answer(rewards, project)))
            except NotAtHand:
                if not only_at_hand:
                    raise
        return tables

    return Tables(opened(training_sources(settings.mapping)), opened(held_out_sources(settings.mapping)))


def check_problems(tables: Tables, settings: RlSettings, project: Path) -> None:
    """Runs the checks that need no tokenizer."""
    arguments = sorted(settings.reward_args or ())
    for table in tables.training:
        rewards = _rewards_of(table.source, settings, project)
        signatures = {name: each and each._replace(place="") for name, each in signatures_of(rewards, project).items()}
        check = functools.partial(_check_all_answers, table, rewards, project, arguments)
        table.remembered(["answers", signatures, arguments], check)
    for table in tables.held_out:
        rewards = _rewards_of(table.source, settings, project)
        check_answers(table.first(_most_prompts(table, settings)), rewards, project, arguments)


def check_held_out(tables: Tables, settings: RlSettings) -> None:
    for table in () if settings.eval.trained_problems else tables.held_out:
        keys = _held_out_keys(table, settings)
        if (shared := np.flatnonzero(_among(keys, [each.problem_keys() for each in tables.training]))).size:
            first, data = shared[0], key_of(table.source.name, "data")
            copies = (
                each[row] for each in tables.training for row in np.flatnonzero(each.problem_keys() == keys[first])
            )
            raise UserError(
                f"{len(shared)} of {len(keys)} held-out problems are trained on too; the first, {table[first].place}, "
                f"is {next(copies).place}. Give `{data}` other rows or another `split`; or set "
                "`eval.trained-problems` to `drop` them from training, or to `allow` them."
            )


def check_answers(
    problems: Iterable[Problem], rewards: list[str], project: Path, arguments: Collection[str] = ()
) -> None:
    check = row_check(rewards, project, arguments)
    for problem in problems:
        check(problem)


def prompt_sets(tables: Tables, chat: Chat, settings: RlSettings) -> PromptSets:
    if unknown := [token for token in settings.stop_token_ids if chat.fault_of([token])]:
        raise UserError(f"the model has no token with the id {unknown[0]}. Correct `stop-token-ids`.")
    held_out = {table.source.name: _held_out_prompts(table, chat, settings) for table in tables.held_out}
    keys = [_held_out_keys(table, settings) for table in tables.held_out]
    drops_shared = settings.eval.trained_problems == "drop"
    parts, dropped, first_index = [], 0, 0
    for table in tables.training:
        rows = np.flatnonzero(~_among(table.problem_keys(), keys if drops_shared else []))
        if not rows.size:
            cause = f"every training problem of {table.source.path} is held out too, so none is left."
            raise UserError(f"{cause} Give the evaluation other rows.")
        kept = _short_enough(table, rows, chat, settings)
        parts.append(SourcePrompts(table, kept, chat, first_index))
        dropped, first_index = dropped + len(rows) - len(kept), first_index + len(table)
    trained = [] if drops_shared else [table.problem_keys() for table in tables.training]
    return PromptSets(TrainingPrompts(parts), held_out, dropped, sum(int(_among(each, trained).sum()) for each in keys))


def _rewards_of(source: DataSource, settings: RlSettings, project: Path) -> list[str]:
    """Returns the rewards that are sure to score a source. An environment's own may take the place of `reward`."""
    if source.reward or source.has_replies:
        return [source.reward] if source.reward else []
    environment = settings.environment
    is_replaced = environment and not settings.rewards and environment_may_score(environment.class_, project)
    return [] if is_replaced else list(settings.rewards or [settings.reward])


def _check_all_answers(table: Table, rewards: list[str], project: Path, arguments: list[str]) -> None:
    if rewards:
        rows = with_bar(table, f"Checking the answers of {table.source.path}", len(table))
        check_answers(rows, rewards, project, arguments)


def _most_prompts(table: Table, settings: RlSettings) -> int | None:
    return eval_sets(settings)[table.source.name].max_prompts


def _held_out_keys(table: Table, settings: RlSettings) -> np.ndarray:
    return table.problem_keys()[: _most_prompts(table, settings)]


def _among(keys: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
    """Marks the keys that any of the others has. `np.isin` would take ten times the memory of the larger side."""
    found = np.zeros(len(keys), bool)
    for other in map(np.sort, others):
        found |= other.take(other.searchsorted(keys), mode="clip") == keys
    return found


def _held_out_prompts(table: Table, chat: Chat, settings: RlSettings) -> list[Prompt]:
    name = table.source.name
    own = eval_sets(settings)[name]
    prompts = tokenize(table.first(own.max_prompts), chat, source=name)
    limits = [_Limit("max-prompt-len", lengths_of(own, settings)[0], np.array([len(each.ids) for each in prompts]))]
    if table.source.has_replies:
        lengths = np.array([len(response_to(each, chat).ids) for each in prompts])
        limits.append(_Limit("max-response-len", settings.max_response_len, lengths, "replies"))
    for limit in (each for each in limits if each.is_exceeded.any()):
        key = limit.setting if table.source.has_replies else key_of(name, limit.setting)
        fix = f"Set `{key}: {limit.lengths.max()}`, since a score must cover them all."
        raise UserError(f"{limit.cause('held-out', table[limit.lengths.argmax()])} {fix}")
    return prompts


def _short_enough(table: Table, rows: np.ndarray, chat: Chat, settings: RlSettings) -> np.ndarray:
    """Returns the rows within the length limits, or refuses the data if too many are over.

    A reply is never cut, since the model would learn not to end its turn.
    """
    limits = [_Limit("max-prompt-len", settings.max_prompt_len, prompt_lengths(table, chat)[rows])]
    if table.source.has_replies:
        lengths = response_lengths(table, chat)[rows]
        limits.append(_Limit("max-response-len", settings.max_response_len, lengths, "replies"))
    kept = rows[~np.any([each.is_exceeded for each in limits], axis=0)]
    if kept.size and (len(rows) - len(kept) <= _MOST_DROPPED * len(rows) or settings.data.long_prompts == "drop"):
        return kept
    exceeded = [each for each in limits if each.is_exceeded.any()]
    cause = " ".join(each.cause("training", table[rows[each.lengths.argmax()]]) for each in exceeded)
    needed = " and ".join(f"`{each.setting}: {each.lengths.max()}`" for each in exceeded)
    otherwise = "set `data.long-prompts: drop` to train without" if kept.size else "nothing is left to train on"
    raise UserError(f"{cause} Set {needed}, or {otherwise}.")
