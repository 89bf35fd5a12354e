"""Saves and loads checkpoints to resume from, in Megatron's distributed format, and decides when one is due."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from torch.distributed.checkpoint import CheckpointException

from rollcall.spec import UserError, write_json
from rollcall.spec.checkpoint_folders import saved_folders, steps_of
from rollcall.spec.manifest import checksum
from rollcall_runner.models.adapter_files import Adapted
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.runtime.no_pickles import restricted_unpickling
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.atomic_folder import atomic_folder, remove_folder
from rollcall_runner.training.checkpoint_files import (
    CHECKPOINT_VERSION,
    METRICS_FILE,
    PROGRESS_FILE,
    Checkpoint,
    inventory,
    newest_whole,
)
from rollcall_runner.training.checkpoint_writer import Background, PlannedSave
from rollcall_runner.training.trainer import Trainer

_MINUTES = 30  # between saves, unless `save-minutes` is set
_WORK_PER_SAVE = 20  # or this many times as long as the last save took, so that a large model spends 5% on them
log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(
        self, folder: Path, interval: int, precision: str, minutes: float | None = None, keep: int = 2, spare: float = 0
    ) -> None:
        """`spare` is the bytes of the GPU that no phase of the job needs."""
        self._spare, self._copies = spare, list[torch.Tensor]()
        self.are_wanted, self._keep = interval > 0, keep
        self._folder, self._interval, self._precision, self._minutes = folder, interval, precision, minutes
        self._last: Path | None = None  # the newest that is known to be whole
        self._saved_at, self._saving_s = time.monotonic(), 0.0
        self._saving: Background | None = None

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
        stream: Mapping[str, Any] = {},
        best: int | None = None,
        in_background: bool = False,
        files: Mapping[str, bytes] = {},
    ) -> None:
        """Saves a checkpoint. Only the first rank gives `metrics`, the file's text, the `best` step and `files`.

        After one `in_background`, call `wait` before the trainer's tensors change or are offloaded.
        """
        self.wait()
        self._copies.clear()
        team, target, started = trainer.team.in_background, self._folder / f"step-{steps_done:06}", time.monotonic()
        progress = {"version": CHECKPOINT_VERSION, "steps_done": steps_done, "precision": self._precision}
        progress |= {"counters": trainer.from_last_stage(trainer.counters.totals()), "evaluated": evaluated}
        progress["stream"] = copy.deepcopy(stream)
        progress |= {"lora": trainer.adapted._asdict()} if trainer.adapted else {}
        with ExitStack() as stack:
            folder = stack.enter_context(atomic_folder(target, team))
            validates, room = not self._saving, self._room() if in_background else 0  # the layout stays
            planned = PlannedSave(trainer.sharded_state(), folder, validates, room)
            publishing = stack.pop_all()

        self._copies, planned.copies, is_copy = planned.copies, [], bool(planned.copies)

        def write(has_read: Callable[[], None]) -> None:
            if is_copy:
                has_read()
            with publishing:
                try:
                    planned.write(team)
                except CheckpointException as error:
                    raise JobError(f"{target} could not be saved ({_cause(error)}). Check its disk's space.") from error
                has_read()
                planned.sync(team)
                for name, content in files.items():
                    (folder / name).write_bytes(content)
                _seal(folder, target, team, progress, metrics)
            log.info("Saved %s", target)
            if team.is_first:
                self._drop_older(steps_done, best)
            self._last, self._saving_s = target, time.monotonic() - started

        self._saving, self._saved_at = Background(write), time.monotonic()
        if not in_background:
            self.wait()

    def wait(self, until_whole: bool = True) -> None:
        """Waits for the checkpoint that is being written: until it is whole, or until it has read the tensors."""
        if self._saving:
            self._saving.wait(until_whole)

    def held_bytes(self) -> int:
        """Frees the copy of a checkpoint that is whole, and gives the bytes that stay until the next call or save."""
        if self._saving and self._saving.is_over:
            self._copies.clear()
        return sum(each.nbytes for each in self._copies)

    def _room(self) -> float:
        """Takes half, since the estimate may be low, and other programs may share the GPU."""
        is_on_gpu = self._spare and torch.cuda.is_initialized()
        return (min(self._spare, torch.cuda.mem_get_info()[0]) if is_on_gpu else self._spare) / 2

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
        _require_same_adapters(checkpoint, trainer.adapted)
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


def _require_same_adapters(checkpoint: Checkpoint, ours: Adapted | None) -> None:
    def trained(adapted: Adapted | None) -> str:
        return f"adapters of rank {adapted.rank} and alpha {float(adapted.alpha)}" if adapted else "the whole model"

    if (saved := trained(checkpoint.adapted)) != trained(ours):
        raise UserError(
            f"{checkpoint.path} holds {saved}, and this job trains {trained(ours)}. Set `lora` as it was, or submit "
            "the job with --from-start."
        )
    if checkpoint.adapted != ours:
        raise UserError(
            f"{checkpoint.path} holds only adapters, and the model's weights are not those that they were trained on. "
            "Restore the model that the job began with, and retry it."
        )


def _seal(folder: Path, target: Path, team: Team, progress: dict[str, Any], metrics: str) -> None:
    team.on_first(lambda: (folder / METRICS_FILE).write_text(metrics, encoding="utf-8"))
    files = inventory(folder, team.on_first(lambda: sorted(path.name for path in folder.iterdir())), team)
    if unread := [f"{name}: {entry['error']}" for name, entry in files.items() if "error" in entry]:
        raise JobError(f"{target} could not be read back ({unread[0]}). Check its disk.")
    if team.is_first:
        progress = progress | {"files": files}
        write_json(folder / PROGRESS_FILE, progress | {"checksum": checksum(progress)})


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    if "Weights only load failed" in str(cause):  # torch's own text advises turning the restriction off
        return "it holds a pickle of more than tensors and plain values"
    return str(cause)
