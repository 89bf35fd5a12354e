"""Sends metrics to TensorBoard and W&B. Each runs in a thread, so one that fails or hangs costs only its own charts."""

from __future__ import annotations

import importlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.masking import own_masker

Write = Callable[[int, Mapping[str, float]], None]
Opener = Callable[[JobSpec, RunFolder, int], AbstractContextManager[Write]]  # given the first step
log = logging.getLogger(__name__)


class Sink:
    def __init__(self, name: str, opener: Opener, spec: JobSpec, folder: RunFolder) -> None:
        self._name = name
        self._steps: queue.SimpleQueue[tuple[int, Mapping[str, float]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drain, args=(opener, spec, folder), name=name, daemon=True)
        self._thread.start()

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._steps.put((step, dict(metrics)))

    def close(self, patience_s: float) -> None:
        self._steps.put(None)
        self._thread.join(patience_s)
        if self._thread.is_alive():
            log.warning(
                "%s has not finished after %g s, and is left behind. metrics.jsonl has all.", self._name, patience_s
            )

    def _drain(self, opener: Opener, spec: JobSpec, folder: RunFolder) -> None:
        try:
            if first := self._steps.get():
                folder.sinks.mkdir(exist_ok=True)
                with opener(spec, folder, first[0]) as write:
                    write(*first)
                    for step in iter(self._steps.get, None):
                        write(*step)
        except (Exception, SystemExit) as error:
            log.warning("%s failed, and the job goes on without it: %s: %s", self._name, type(error).__name__, error)


@contextmanager
def _tensorboard(spec: JobSpec, folder: RunFolder, first_step: int) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    # Steps that a resumed job runs again replace those on file.
    with closing(SummaryWriter(str(folder.sinks / "tensorboard"), purge_step=first_step)) as writer:
        yield write


@contextmanager
def _wandb(spec: JobSpec, folder: RunFolder, first_step: int) -> Iterator[Write]:
    wandb = importlib.import_module("wandb")
    try:
        run = wandb.init(
            **spec.monitoring["wandb"],
            id=spec.id,
            group=f"{spec.key} {spec.name}".strip(),
            resume="allow",
            config=own_masker().json(spec.settings),
            dir=folder.sinks,
            settings=wandb.Settings(console="off", silent=True, disable_git=True),
        )
        yield lambda step, metrics: run.log(dict(metrics), step=step, commit=True)
        run.finish()
    finally:
        wandb.teardown()  # ends its helper process


OPENERS: dict[str, Opener] = {"tensorboard": _tensorboard, "wandb": _wandb}
