"""Saves and loads checkpoints to resume from, in Megatron's distributed format, and decides when one is due."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from torch.distributed.checkpoint import CheckpointException

from rollcall.spec import UserError, write_json
from rollcall.spec.manifest import checksum
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.runtime.no_pickles import restricted_unpickling
from rollcall_runner.training.atomic_folder import atomic_folder, remove_folder
from rollcall_runner.training.checkpoint_files import (
    CHECKPOINT_VERSION,
    METRICS_FILE,
    PROGRESS_FILE,
    Checkpoint,
    inventory,
    newest_whole,
    saved_folders,
    steps_of,
)
from rollcall_runner.training.trainer import Trainer

_MINUTES = 30  # between saves, unless `save-minutes` is set
_WORK_PER_SAVE = 20  # or this many times as long as the last save took, so that a large model spends 5% on them
log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(
        self, folder: Path, interval: int, precision: str, minutes: float | None = None, keep: int = 2
    ) -> None:
        self.are_wanted, self._keep = interval > 0, keep
        self._folder, self._interval, self._precision, self._minutes = folder, interval, precision, minutes
        self._last: Path | None = None  # the newest that is known to be whole
        self._saved_at, self._saving_s = time.monotonic(), 0.0

    def is_due(self, steps_done: int) -> bool:
        """Says whether a checkpoint is due. Ask one rank only, since it reads the clock."""
        longest_s = 60 * self._minutes if self._minutes else max(60 * _MINUTES, _WORK_PER_SAVE * self._saving_s)
        return self.are_wanted and (steps_done % self._interval == 0 or time.monotonic() - self._saved_at >= longest_s)

    def save(
        self,
        trainer: Trainer,
        steps_done: int,
        metrics: str = "",
        evaluated: bool = True,
        stream: Mapping[str, int] = {},
        best: int | None = None,
    ) -> None:
        """Saves a checkpoint. Only the first rank need give `metrics`, the file's text, and the `best` step."""
        team, target, started = trainer.team, self._folder / f"step-{steps_done:06}", time.monotonic()
        progress = {"version": CHECKPOINT_VERSION, "steps_done": steps_done, "precision": self._precision}
        progress |= {"counters": trainer.from_last_stage(trainer.counters.totals()), "evaluated": evaluated}
        progress["stream"] = stream
        with atomic_folder(target, team) as folder:
            try:
                # With one thread, torch would pin a copy of all the weights, and never give it back.
                strategy = TorchDistSaveShardedStrategy(thread_count=2)
                dist_checkpointing.save(trainer.sharded_state(), str(folder), strategy)
            except CheckpointException as error:
                raise JobError(f"{target} could not be saved ({_cause(error)}). Check its disk's space.") from error
            team.on_first(lambda: (folder / METRICS_FILE).write_text(metrics, encoding="utf-8"))
            files = inventory(folder, team.on_first(lambda: sorted(path.name for path in folder.iterdir())), team)
            if unread := [f"{name}: {entry['error']}" for name, entry in files.items() if "error" in entry]:
                raise JobError(f"{target} could not be read back ({unread[0]}). Check its disk.")
            progress["files"] = files
            if team.is_first:
                write_json(folder / PROGRESS_FILE, progress | {"checksum": checksum(progress)})
        log.info("Saved %s", target)
        if team.is_first:
            self._drop_older(steps_done, best)
        self._last, self._saved_at, self._saving_s = target, time.monotonic(), time.monotonic() - started

    def _drop_older(self, steps_done: int, best: int | None) -> None:
        """Those after the last one that was saved or loaded were passed over as damaged, and do not count."""
        older = [path for path in saved_folders(self._folder) if steps_of(path) < steps_done]
        whole = [path for path in older if self._last and steps_of(path) <= steps_of(self._last)]
        kept = [*whole[::-1][: self._keep - 1], *(path for path in whole if steps_of(path) == best)]
        for path in set(older).difference(kept):
            remove_folder(path)

    def restore(self, trainer: Trainer, checkpoint: Checkpoint | None = None) -> int:
        """Loads an intact checkpoint, by default the newest, and returns the number of steps that are done."""
        if not (checkpoint := checkpoint or newest_whole(self._folder, trainer.team)):
            return 0
        wanted = trainer.sharded_state(as_formerly=checkpoint.version < 3)
        wanted.pop("updates", None)  # a plain value, which comes with the rest
        try:
            with restricted_unpickling():
                state = dist_checkpointing.load(wanted, str(checkpoint.path))
        except CheckpointException as error:
            raise UserError(
                f"{checkpoint.path} cannot be loaded ({_cause(error)}). Move it out of {self._folder} and retry the "
                "job, which then goes on from the checkpoint before, or from the start."
            ) from error
        trainer.load_state(state)
        trainer.counters.resume(checkpoint.counters)
        self._last = checkpoint.path
        log.info("Resumed from %s", checkpoint.path)
        return checkpoint.steps_done


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    if "Weights only load failed" in str(cause):  # torch's own text advises turning the restriction off
        return "it holds a pickle of more than tensors and plain values"
    return str(cause)
