"""Writes a task of reasoning-gym as data files, so that a job's id covers its problems as it covers any data."""

from __future__ import annotations

import itertools
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollcall.spec import UserError, staged
from rollcall.spec.typos import did_you_mean

_DRAWS_PER_ROW = 20


def write_gym_data(task: str, folder: Path, counts: Mapping[str, int], options: Mapping[str, Any]) -> list[Path]:
    """Writes a file for each split. One series fills all, since that of the next seed repeats it but for one row."""
    files = [folder / f"{split}.jsonl" for split in counts]
    if present := [file for file in files if file.exists()]:
        raise UserError(f"{present[0]} exists. Name another folder, or remove it.")
    wanted = sum(counts.values())
    rows = list(itertools.islice(_distinct_rows(task, {"seed": 0, **options, "size": wanted * _DRAWS_PER_ROW}), wanted))
    if len(rows) < wanted:
        raise UserError(
            f"{task} gave only {len(rows):,} different questions. Ask for fewer rows, or widen it with --set."
        )
    folder.mkdir(parents=True, exist_ok=True)
    remaining = iter(rows)
    for file, count in zip(files, counts.values(), strict=True):
        with staged(file) as partial:
            partial.write_text("".join(f"{row}\n" for row in itertools.islice(remaining, count)), encoding="utf-8")
    return files


def _distinct_rows(task: str, options: dict[str, Any]) -> Iterator[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)  # from its dependencies
            from reasoning_gym.factory import DATASETS, create_dataset
            from reasoning_gym.utils import SYSTEM_PROMPTS
    except ImportError as error:
        raise UserError(f"reasoning-gym cannot be imported ({error}). Install Rollcall's `gym` extra.") from error
    if task not in DATASETS:
        raise UserError(f"reasoning-gym has no task `{task}`.{did_you_mean(task, DATASETS)}")
    seen = set()
    try:
        for entry in create_dataset(task, **options):
            if entry["question"] not in seen:
                seen.add(entry["question"])
                texts = {"system": SYSTEM_PROMPTS["simple"], "user": entry["question"]}
                messages = [{"role": role, "content": text} for role, text in texts.items()]
                stored = repr({"task": task, "options": options, "entry": _literal(entry)})  # JSON would lose tuples
                yield json.dumps({"prompt": messages, "answer": entry["answer"], "reasoning_gym": stored})
    except (AssertionError, TypeError, ValueError) as error:  # its tasks check their options with `assert`
        known = ", ".join(vars(DATASETS[task][1]()))
        raise UserError(f"{task} refuses its options ({error}). Correct --set; it has {known}.") from error


def _literal(value: Any) -> Any:
    """Turns into text what `ast.literal_eval` could not read back, such as a Fraction."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_literal, value))
    if isinstance(value, dict):
        return {_literal(key): _literal(each) for key, each in value.items()}
    is_plain = type(value) in (str, int, bool, type(None)) or (type(value) is float and math.isfinite(value))
    return value if is_plain else str(value)
