"""Reads a job's symptoms from its run folder. `status` uses this too, so it loads no numerical library."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rollcall.fit.symptoms import SYMPTOMS, SYMPTOMS_FILE, SYMPTOMS_VERSION, Episode, Row, Watch
from rollcall.spec import JobSpec, RunFolder, UserError

_TYPES = [str, int, int, bool, str]


def symptoms_in(root: Path | str) -> list[Episode]:
    """Returns what the job has recorded. Without such a record, its steps are judged as it would have judged them."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        with open(f"{root}/{SYMPTOMS_FILE}", "rb", buffering=0) as file:  # noqa: PTH123 (`status` reads thousands)
            record = json.loads(file.read())
        episodes = [Episode(**fields) for fields in record["episodes"]]
        if record["version"] == SYMPTOMS_VERSION and all(map(_is_whole, episodes)):
            return episodes
    if os.path.exists(f"{root}/metrics.jsonl"):  # noqa: PTH110
        folder = RunFolder(Path(root))
        # Damage is named by those who need the figures.
        with contextlib.suppress(UserError, OSError, ValueError, TypeError, AttributeError, ArithmeticError):
            return Watch(JobSpec.read(folder.spec), _rows(folder.metrics)).episodes
    return []


def in_words(episodes: Iterable[Episode]) -> str:
    return ", ".join(each.text for each in episodes)


def is_sick(episodes: Iterable[Episode]) -> bool:
    return any(not each.is_over for each in episodes)


def _is_whole(episode: Episode) -> bool:
    return [*map(type, vars(episode).values())] == _TYPES and episode.symptom in SYMPTOMS


def _rows(path: Path) -> Iterator[Row]:
    import msgspec

    decode = msgspec.json.Decoder().decode
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, RecursionError):
                try:
                    row = decode(line)
                except msgspec.DecodeError:  # NaN, which strict JSON lacks
                    row = json.loads(line)
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row
