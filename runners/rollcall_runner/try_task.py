"""Tries tasks without their model's weights: a JSON list of job specs on stdin, one of `TriedTask` on stdout."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from rollcall.fit.user_modules import environment_may_score
from rollcall.spec import JobSpec, UserError
from rollcall.spec.algorithms import NO_REWARD
from rollcall.spec.trial import Stretch, TriedRow, TriedSource, TriedTask
from rollcall_runner import preflight
from rollcall_runner.runtime.without_torch import without_torch
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.loading import load_chat
from rollcall_runner.tasks.data.table import Table
from rollcall_runner.tasks.prompt_sets import load_tables
from rollcall_runner.tasks.prompts import Prompt, prompt_lengths, tokenize
from rollcall_runner.tasks.responses import response_lengths, response_to
from rollcall_runner.tasks.rewards.scoring import Scorer
from rollcall_runner.tasks.rewards.trial import RewardTrial

_ROWS_FOR_WRONG_ANSWERS = 100


def try_task(spec: JobSpec, task: TriedTask, rows: int, replies: Sequence[str]) -> None:
    """Fills `task`, as far as it gets. A refusal of the job need not keep its prompts from being shown."""
    settings, project = spec.rl, Path(spec.project_dir)
    task["errors"] += preflight.problems(spec)
    if not (model := preflight.checked_model(spec)):
        raise UserError(f"the tokenizer of {spec.model} is not at hand. Try again where the Hub can be reached.")
    chat, tables = load_chat(model, settings, project), load_tables(settings, project)
    environment = settings.environment and settings.environment.class_
    of_job = [name for name in settings.rewards or [settings.reward] if name != NO_REWARD]
    if environment and environment_may_score(environment, project):
        task["notes"].append(f"The reward of {environment} needs a conversation, and is not tried.")
        of_job = of_job if settings.rewards else []
    with ExitStack() as cleanup:
        try:
            scorer = cleanup.enter_context(Scorer(settings, project))
        except UserError as error:
            scorer = None
            task["errors"].append(str(error))
        for use, its_tables in (("training", tables.training), ("held out", tables.held_out)):
            for table in its_tables:
                rewards = [table.source.reward] if table.source.reward else of_job
                trial = RewardTrial(scorer, chat, rewards) if scorer and rewards else None
                task["sources"].append(_tried(table, use, chat, trial, rows, replies))


def _tried(
    table: Table, use: str, chat: Chat, trial: RewardTrial | None, rows: int, replies: Sequence[str]
) -> TriedSource:
    prompts, repeats = tokenize(table.first(rows), chat), table.repeats()
    verdicts = trial.verdicts(prompts, table.first(_ROWS_FOR_WRONG_ANSWERS), replies) if trial else [[]] * len(prompts)
    has_replies = table.source.has_replies
    return TriedSource(
        title=" ".join(filter(None, [use, table.source.name and f"`{table.source.name}`", f"({table.source.path})"])),
        count=len(table),
        tokens=_spread(prompt_lengths(table, chat)),
        response_tokens=_spread(response_lengths(table, chat)) if has_replies else [],
        rewards=list(trial.rewards) if trial else [],
        rows=[
            TriedRow(
                place=prompt.problem.place,
                prompt=prompt.text,
                tokens=len(prompt.ids),
                replies=its,
                response=_stretches(prompt, chat) if has_replies else [],
            )
            for prompt, its in zip(prompts, verdicts, strict=True)
        ],
        repeats=repeats.rows,
        first_repeats=repeats.places,
    )


def _spread(lengths: np.ndarray) -> list[int]:
    return list(np.percentile(lengths, [0, 50, 100]).astype(int).tolist())


def _stretches(prompt: Prompt, chat: Chat) -> list[Stretch]:
    ids, replies = response_to(prompt, chat)
    cuts = itertools.pairwise(itertools.chain(*replies))
    return [Stretch(text=chat.decode(ids[a:b]), tokens=b - a, is_learned=(a, b) in replies) for a, b in cuts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("replies", type=json.loads)
    arguments, tasks = parser.parse_args(), dict[str, TriedTask]()
    with without_torch():
        for spec in (JobSpec(**fields) for fields in json.load(sys.stdin)):
            task = tasks.setdefault(preflight.task_key(spec), TriedTask(jobs=[], sources=[], notes=[], errors=[]))
            task["jobs"].append(spec.id)
            try:
                if len(task["jobs"]) == 1:
                    try_task(spec, task, arguments.rows, arguments.replies)
            except UserError as error:
                task["errors"].append(str(error))
    print(json.dumps(list(tasks.values())))


if __name__ == "__main__":
    main()
