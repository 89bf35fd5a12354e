"""Asks Slurm for the name and the limits of its cluster."""

from __future__ import annotations

import functools
import re
import shutil

from rollcall.cluster.host import slurm
from rollcall.config.runner import Runner
from rollcall.spec import UserError
from rollcall.spec.typos import did_you_mean

_DEFAULT_ARRAY_SIZE = 1001


class Site:
    """Caches Slurm's configuration. With `ask=False`, it gives Slurm's defaults and runs no command."""

    def __init__(self, ask: bool) -> None:
        self.is_asked = ask

    @staticmethod
    def is_here() -> bool:
        return shutil.which("sbatch") is not None

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        return slurm.settings() if self.is_asked else {}

    @property
    def cluster(self) -> str | None:
        return self._settings.get("ClusterName")

    @property
    def hides_jobs(self) -> bool:
        """Returns whether squeue leaves out other users' jobs."""
        return "jobs" in self._settings.get("PrivateData", "")

    @property
    def enforces_limits(self) -> bool:
        """Returns whether associations and QOSs can limit the number of a user's jobs."""
        return "limits" in self._settings.get("AccountingStorageEnforce", "")

    @functools.cached_property
    def array_size(self) -> int:
        stated = re.match(r"\d{1,18}", self._settings.get("MaxArraySize", ""))
        size = int(stated[0]) if stated else _DEFAULT_ARRAY_SIZE
        tasks = re.search(r"max_array_tasks=(\d{1,18})", self._settings.get("SchedulerParameters", ""))
        return max(1, min(size, int(tasks[1])) if tasks else size)

    @functools.cached_property
    def _node_kinds(self) -> list[slurm.NodeKind]:
        return slurm.node_kinds() if self.is_asked else []

    def nodes(self, runner: Runner, partition: str | None) -> list[slurm.NodeKind]:
        known = sorted({kind.partition for kind in self._node_kinds})
        wanted = partition.split(",") if partition else []
        if known and (unknown := [name for name in wanted if name not in known]):
            near = did_you_mean(unknown[0], known)
            raise UserError(
                f"runner {runner.name}: Slurm has no partition {unknown[0]}, only {', '.join(known)}.{near}"
            )
        return slurm.in_partition(self._node_kinds, partition)
