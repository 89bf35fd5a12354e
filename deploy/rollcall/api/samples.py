"""Reads a job's samples. Each step's file appears whole, so the job may be running."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.api.following import Warn, poll
from rollcall.api.phrases import step_list
from rollcall.cluster.host.records import names_in
from rollcall.cluster.host.tails import last_metrics
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.evidence.objects import NEWEST_VERSION
from rollcall.spec import RunFolder, UserError
from rollcall.spec.shapes import newer_format
from rollcall.wording import plural

Row = dict[str, Any]


@dataclass(frozen=True)
class Wanted:
    """Each field is the option of `rollcall samples` that has the same name."""

    step: int | str = "last"  # or "first", "all", or a range such as "10-20"
    eval: bool = False
    min_reward: float | None = None
    max_reward: float | None = None
    failed: bool = False
    truncated: bool = False
    contains: str | None = None

    def admits(self, row: Row) -> bool:
        reward = row["reward"]
        return not (
            (self.min_reward is not None and not (reward is not None and reward >= self.min_reward))
            or (self.max_reward is not None and not (reward is not None and reward <= self.max_reward))
            or (self.failed and not row.get("failure"))
            or (self.truncated and not row.get("truncated"))
            or (self.contains and not any(self.contains in text for _, text in conversation(row)))
        )


class Step(NamedTuple):
    number: int  # from 1; of an evaluation, the steps done before it
    rewards: list[float | None]  # of all of its samples
    samples: list[Row]  # those that are wanted


def read_samples(ledger: Ledger, job: JobInfo, wanted: Wanted, warn: Warn, follow: bool = False) -> Iterator[Step]:
    """Yields the wanted steps. With `follow` it also yields the later ones as they come, until the job has ended."""
    if None not in (wanted.min_reward, wanted.max_reward) and (wanted.min_reward or 0) > (wanted.max_reward or 0):
        raise UserError(f"No reward is at least {wanted.min_reward:g} and at most {wanted.max_reward:g}.")
    folder = ledger.store.run(job.id)
    masker = ledger.masker_of(job.id)
    first, last = _bounds(wanted.step, list(_files(folder, wanted.eval)), follow)
    seen: set[int] = set()
    for _ in poll(ledger, [job], warn) if follow else [None]:
        files = _files(folder, wanted.eval)
        seen &= files.keys()  # a requeued job does some steps again
        for number in (each for each in files if first <= each <= last and each not in seen):
            seen.add(number)
            rewards, rows = [], []
            for row in _rows(files[number], warn):
                rewards.append(row["reward"])
                if wanted.admits(row):
                    rows.append(masker.json(row) | {"step": number})
            yield Step(number, rewards, rows)
        if last in seen:
            return
    if not seen:
        raise UserError(_why_none(ledger, job, wanted))


def conversation(row: Row) -> list[tuple[str, str]]:
    """Returns each message's role and text: the prompt's, and then the reply or the turns that followed."""
    turns = [each for each in row.get("turns") or () if isinstance(each, dict)]
    messages = [*row["messages"], *(turns or [{"role": "assistant", "content": row["completion"]}])]
    return [(str(each.get("role", "")), _text(each)) for each in messages]


def _text(message: Row) -> str:
    parts = [message.get("content"), message.get("tool_calls")]
    return "\n".join(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in parts if each)


def _files(folder: RunFolder, held_out: bool) -> dict[int, Path]:
    """Maps steps to their sample files, without those of an earlier attempt that the job has gone back behind."""
    pattern = re.compile(rf"{'eval' if held_out else 'step'}-(\d+)\.jsonl")
    found = {
        int(each[1]) + (not held_out): each[0] for each in map(pattern.fullmatch, names_in(folder.samples)) if each
    }
    done = last_metrics(folder.metrics).get("step")
    return {step: folder.samples / found[step] for step in sorted(found) if done is None or step <= done + 1}


def _bounds(step: int | str, present: list[int], follow: bool) -> tuple[float, float]:
    if step == "all" or (step in ("first", "last") and not present):
        return 0, float("inf")
    if step in ("first", "last"):
        number = present[0 if step == "first" else -1]
        return number, float("inf") if follow else number
    found = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", str(step))
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise UserError(f"{step!r} is no step. Give a number from 1 on, a range such as 10-20, first, last or all.")
    return int(found[1]), int(found[2] or found[1])


def _rows(path: Path, warn: Warn) -> Iterator[Row]:
    damaged = []
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                is_newer = row["version"] > NEWEST_VERSION
                is_whole = isinstance(row["reward"], int | float | None) and bool(conversation(row))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                is_newer = is_whole = False
            if is_newer:
                raise UserError(newer_format(path))
            if is_whole:
                yield row
            else:
                damaged.append(number)
    if damaged:
        warn(f"{path}:{damaged[0]}: this is no sample. Left out: {plural(len(damaged), 'damaged line')}.")


def _why_none(ledger: Ledger, job: JobInfo, wanted: Wanted) -> str:
    folder, spec = ledger.store.run(job.id), StoredSpecs(ledger).get(job.id)
    kind = "evaluation" if wanted.eval else "samples"
    if steps := list(_files(folder, wanted.eval)):
        return f"{job.id} has no {kind} at step {wanted.step}, only at {step_list(steps)}."
    if spec and spec.scenario == "sft":
        return f"{job.id} is an `sft` job, which generates nothing. `rollcall try {spec.key}` shows what it learns."
    if spec and spec.scenario != "rl":
        return f"{job.id} is a `{spec.scenario}` job, and only `rl` jobs have samples. Its files are in {folder.root}."
    if spec and wanted.eval and not (spec.rl.eval.data or spec.rl.eval.sets):
        return f"{job.id} has no held-out data. Give its scenario `eval.data`, or leave out --eval."
    if not wanted.eval and _files(folder, held_out=True):
        return f"{job.id} has made no step. --eval shows its evaluation."
    state = job_states(ledger, [job])[0]
    advice = "--follow waits for the first." if state.active else f"`rollcall status {job.id}` says more."
    return f"{job.id} has no {kind}{' yet' * state.active}: it is {state.state}. {advice}"
