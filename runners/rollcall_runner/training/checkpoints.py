"""Checkpoints to resume from, in Megatron's distributed format."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from megatron.core import dist_checkpointing

from rollcall.spec import UserError, write_json
from rollcall_runner.training.atomic_folder import atomic_folder, remove_folder
from rollcall_runner.training.trainer import Trainer

CHECKPOINT_VERSION = 1
_KEPT = 2
log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, folder: Path, interval: int) -> None:
        self._folder = folder
        self._interval = interval

    def is_due(self, steps_done: int) -> bool:
        return self._interval > 0 and steps_done % self._interval == 0

    def save(self, trainer: Trainer, steps_done: int) -> None:
        target = self._folder / f"step-{steps_done:06}"
        with atomic_folder(target) as folder:
            dist_checkpointing.save(trainer.sharded_state(), str(folder))
            progress = {"version": CHECKPOINT_VERSION, "steps_done": steps_done, "counters": trainer.counters.totals()}
            write_json(folder / "progress.json", progress)
        log.info("Saved %s", target)
        for old in self._saved()[:-_KEPT]:
            remove_folder(old)

    def restore(self, trainer: Trainer) -> int:
        """Load the newest checkpoint, if there is one, and return the next step."""
        if not (saved := self._saved()):
            return 0
        progress = json.loads((saved[-1] / "progress.json").read_bytes())
        if progress["version"] > CHECKPOINT_VERSION:
            raise UserError(f"{saved[-1]}: format version {progress['version']} is newer than this Rollcall. Upgrade.")
        trainer.load_state(dist_checkpointing.load(trainer.sharded_state(loading=True), str(saved[-1])))
        trainer.counters.resume(progress["counters"])
        log.info("Resumed from %s", saved[-1])
        return progress["steps_done"]

    def _saved(self) -> list[Path]:
        return sorted(self._folder.glob("step-" + "[0-9]" * 6))
