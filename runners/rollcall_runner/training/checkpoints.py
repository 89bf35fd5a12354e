"""Checkpoints to resume from, in Megatron's distributed format."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing

from rollcall.spec import UserError, write_json
from rollcall_runner.training.atomic_folder import atomic_folder, remove_folder
from rollcall_runner.training.trainer import Trainer

CHECKPOINT_VERSION = 1
_KEPT = 2
log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, folder: Path, interval: int, precision: str) -> None:
        self._folder = folder
        self._interval = interval
        self._precision = precision

    def is_due(self, steps_done: int) -> bool:
        return self._interval > 0 and steps_done % self._interval == 0

    def save(self, trainer: Trainer, steps_done: int) -> None:
        target = self._folder / f"step-{steps_done:06}"
        counters = trainer.from_last_stage(trainer.counters.totals())
        progress = {"steps_done": steps_done, "precision": self._precision, "counters": counters}
        with atomic_folder(target, trainer.team) as folder:
            dist_checkpointing.save(trainer.sharded_state(), str(folder))
            if trainer.team.is_first:
                write_json(folder / "progress.json", {"version": CHECKPOINT_VERSION} | progress)
        log.info("Saved %s", target)
        for old in _saved(self._folder)[:-_KEPT] if trainer.team.is_first else ():
            remove_folder(old)

    def restore(self, trainer: Trainer) -> int:
        """Load the newest checkpoint, if there is one, and return the next step."""
        if not (saved := _saved(self._folder)):
            return 0
        progress = _progress(saved[-1])
        trainer.load_state(dist_checkpointing.load(trainer.sharded_state(loading=True), str(saved[-1])))
        trainer.counters.resume(progress["counters"])
        log.info("Resumed from %s", saved[-1])
        return progress["steps_done"]


def saved_precision(folder: Path) -> str | None:
    """A job keeps the precision that it began in, even if it resumes on another kind of processor."""
    saved = _saved(folder)
    return _progress(saved[-1])["precision"] if saved else None


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 6))


def _progress(checkpoint: Path) -> dict[str, Any]:
    try:
        progress = json.loads((checkpoint / "progress.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{checkpoint} is damaged ({error}). Remove it to resume from the one before.") from error
    if progress["version"] > CHECKPOINT_VERSION:
        raise UserError(f"{checkpoint}: format version {progress['version']} is newer than this Rollcall. Upgrade it.")
    return progress
