"""Shares GPUs between the trainer and the engine: colocated, with or without offloading."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from rollcall_runner.rollout.engine import Engine, NamedTensors
from rollcall_runner.rollout.vllm.engine import VllmEngine


class Offloadable(Protocol):
    def weights(self) -> NamedTensors: ...
    def offload_all_but_weights(self) -> None: ...
    def offload_weights(self) -> None: ...
    def reload(self) -> None: ...


class Placement(Protocol):
    def to_trainer(self) -> None: ...

    def to_engine(self) -> None:
        """Leaves the engine ready to generate, with the trainer's newest weights."""


class Colocated:
    def __init__(self, engine: Engine, weights: Callable[[], NamedTensors]) -> None:
        self._engine = engine
        self._weights = weights

    def to_trainer(self) -> None:
        pass

    def to_engine(self) -> None:
        self._engine.load_weights(self._weights())


class Offloading:
    """Offloads the idle one of engine and trainer. Both copies of the weights are resident only during a sync."""

    def __init__(self, engine: VllmEngine, trainer: Offloadable) -> None:
        self._engine = engine
        self._trainer = trainer

    def to_trainer(self) -> None:
        self._engine.sleep()
        self._trainer.reload()

    def to_engine(self) -> None:
        self._trainer.offload_all_but_weights()
        self._engine.wake("weights")
        self._engine.load_weights(self._trainer.weights())
        self._trainer.offload_weights()
        self._engine.wake("kv_cache")
