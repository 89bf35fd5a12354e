"""A runner of runners.yaml. Its keys are explained in schemas/runner.schema.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Runner:
    name: str
    executor: str
    launcher: str
    arch: str = "x86_64"
    gpus_per_node: int = 0
    gpu_memory_gib: float | None = None
    cpus_per_node: int | None = None
    host_memory_gib: float | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gres: str = "gpu"
    time_limit_minutes: int = 240
    stall_minutes: float = 20
    max_parallel: int | None = None
    gpu_hour_budget: float | None = None
    cache_dir: str | None = None
    import_partition: str | None = None
    mounts: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    private_network: bool = True
    sbatch: Mapping[str, str | int | bool] = field(default_factory=dict, hash=False)
    monitoring: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def from_mapping(cls, name: str, mapping: Mapping[str, Any]) -> Runner:
        """`mapping` has passed the schema."""
        fields = {key.replace("-", "_"): value for key, value in mapping.items()}
        fields.update(mounts=tuple(fields.get("mounts", ())), env=tuple(fields.get("env", ())))
        return cls(name=name, **fields)

    @property
    def uses_container(self) -> bool:
        return self.launcher != "none"
