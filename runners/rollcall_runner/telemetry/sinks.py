"""Sends metrics to TensorBoard and W&B. Each runs in a thread, so one that fails or hangs costs only its own charts."""

from __future__ import annotations

import functools
import importlib
import json
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Literal, NamedTuple, Protocol

from rollcall.spec import JobSpec, RunFolder, write_json
from rollcall.spec.masking import own_masker

Ending = Literal["finished", "interrupted", "failed"]
_WANDB_RECORD_VERSION = 1
log = logging.getLogger(__name__)


class Point(NamedTuple):
    step: int  # the steps done, so that 0 has only the scores before training
    metrics: Mapping[str, float]


class Writer(Protocol):
    held: int  # it has the points before this step, and wants the rest

    def write(self, point: Point) -> None: ...

    def close(self, ending: Ending) -> None: ...


Opener = Callable[[JobSpec, RunFolder, int], Writer]  # given the step of this attempt's first point


def points_of(step: int, metrics: Mapping[str, Any]) -> list[Point]:
    """Turns a line of metrics.jsonl, whose `step` counts from 0, into points whose steps count from 1."""
    named = {name: value for name, value in metrics.items() if "/" in name and value is not None}
    before = {name: named.pop(name) for name in list(named) if name.startswith("eval_initial/")}
    return [Point(step, before)] * bool(before) + [Point(step + 1, named)]


class Sink:
    def __init__(self, name: str, opener: Opener, spec: JobSpec, folder: RunFolder) -> None:
        self._name, self._open = name, functools.partial(opener, spec, folder)
        self._folder = folder
        self._queue: queue.SimpleQueue[Point | Ending] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def write(self, points: list[Point], earlier: Iterable[Point]) -> None:
        """Queues points for the sink.

        Only the first call reads `earlier`, the points of earlier attempts and of parents.
        """
        if not self._thread:
            arguments = (points[0].step, list(earlier))
            self._thread = threading.Thread(target=self._drain, args=arguments, name=self._name, daemon=True)
            self._thread.start()
        for point in points if self._thread.is_alive() else ():
            self._queue.put(point)

    def end(self, ending: Ending) -> None:
        self._queue.put(ending)

    def wait(self, patience_s: float) -> None:
        if self._thread:
            self._thread.join(patience_s)
        if self._thread and self._thread.is_alive():
            log.warning(
                "%s has not finished after %g s, and is left behind. metrics.jsonl has all.", self._name, patience_s
            )

    def _drain(self, first_step: int, earlier: list[Point]) -> None:
        try:
            self._folder.sinks.mkdir(exist_ok=True)
            writer = self._open(first_step)
            item: Point | Ending = "interrupted"
            try:
                for point in earlier:
                    if point.step >= writer.held:
                        writer.write(point)
                while isinstance(item := self._queue.get(), Point):
                    writer.write(item)
            finally:
                writer.close("interrupted" if isinstance(item, Point) else item)
        except (Exception, SystemExit) as error:
            log.warning("%s failed, and the job goes on without it: %s: %s", self._name, type(error).__name__, error)


class _TensorBoard:
    def __init__(self, spec: JobSpec, folder: RunFolder, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        path = folder.sinks / "tensorboard"
        self.held = first_step if path.exists() else 0
        # Steps that a resumed job runs again replace those on file.
        self._writer = SummaryWriter(str(path), purge_step=self.held)

    def write(self, point: Point) -> None:
        for name, value in point.metrics.items():
            self._writer.add_scalar(name, value, point.step)
        self._writer.flush()

    def close(self, ending: Ending) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Logs to Weights & Biases.

    W&B keeps the first values that a step gets, so an attempt that redoes steps makes a new run, with all steps.
    """

    def __init__(self, spec: JobSpec, folder: RunFolder, first_step: int) -> None:
        self._wandb = importlib.import_module("wandb")
        self._spec, self._folder, self._record = spec, folder, folder.sinks / "wandb.json"
        self._number, self._last_step = 1, -1
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record.read_bytes())
            self._number, self._last_step = int(record["run"]), int(record["last_step"])
        with ExitStack() as helper:
            helper.callback(self._wandb.teardown)  # ends its helper process
            if self._last_step >= first_step:
                earlier = self._init()
                earlier.tags = (*(earlier.tags or ()), "superseded")
                earlier.finish(exit_code=1)
                self._number, self._last_step = self._number + 1, -1
            self._first_step, self._run = first_step, self._init()
            self.held = self._run.step
            self._helper = helper.pop_all()

    def write(self, point: Point) -> None:
        if (last_step := max(point.step, self._first_step)) > self._last_step:  # noted first, since the job may die
            self._last_step = last_step
            write_json(self._record, {"version": _WANDB_RECORD_VERSION, "run": self._number, "last_step": last_step})
        self._run.log(dict(point.metrics), step=point.step, commit=True)

    def close(self, ending: Ending) -> None:
        with self._helper:
            if ending == "interrupted":
                self._run.mark_preempting()
            self._run.finish(exit_code=int(ending != "finished"))

    def _init(self) -> Any:
        spec = self._spec
        return self._wandb.init(
            **spec.monitoring["wandb"],
            id=spec.id if self._number == 1 else f"{spec.id}-{self._number}",
            group=f"{spec.key} {spec.name}".strip(),
            resume="allow",
            config=own_masker().json(spec.settings),
            dir=self._folder.sinks,
            settings=self._wandb.Settings(console="off", silent=True, disable_git=True),
        )


OPENERS: dict[str, Opener] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}
