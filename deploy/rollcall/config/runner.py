"""Describes a runner of runners.yaml. Its keys and defaults come from schemas/runner.schema.json."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollcall.spec.settings import RunnerSettings
from rollcall.spec.typed import Typed

_ATTRIBUTES = [name for name in RunnerSettings.__annotations__ if name != "nested"]
_REQUIRED = {name for name in _ATTRIBUTES if not hasattr(RunnerSettings, name)}
_RESERVED_OPTIONS = (
    *("array", "chdir", "clusters", "error", "export", "export-file", "job-name", "no-requeue", "nodes", "ntasks"),
    *("ntasks-per-node", "open-mode", "output", "parsable", "quiet", "requeue", "signal", "test-only", "time"),
    *("wait", "wrap"),
)


class Runner(RunnerSettings):
    """Holds a runner's settings. Its `mapping` has only what differs from the defaults, as runners.yaml would."""

    def __init__(self, name: str, mapping: Mapping[str, Any]) -> None:
        """Wraps a runner's mapping.

        That has passed the schema, or is a stored batch's and may have another release's keys.
        """
        given = {key.replace("-", "_"): _plain(value) for key, value in mapping.items()}
        if missing := _REQUIRED - given.keys():
            raise TypeError(f"the runner lacks `{min(missing)}`")
        changed = [key for key in _ATTRIBUTES if key in given and given[key] != _default(key)]
        super().__init__({key.replace("_", "-"): given[key] for key in changed})
        self.name = name

    @property
    def uses_container(self) -> bool:
        return self.launcher != "none"

    def sbatch_faults(self) -> Iterator[tuple[str, str]]:
        """Yields each key of `sbatch` that a job's script cannot have, with the cause."""
        for name, value in self.sbatch.items():
            if name in _RESERVED_OPTIONS:
                yield name, f"Rollcall sets sbatch's --{name} itself."
            elif re.search(r"[\x00-\x1f\x7f\\]", f"{name}{value}"):
                yield (
                    name,
                    f"`{name}` holds a line break, a control character or a backslash, which an #SBATCH line cannot.",
                )

    def stored(self) -> dict[str, Any]:
        """Returns the runner as a batch stores it: with its defaults, so that a later release cannot change them."""
        return {"name": self.name} | {key: _plain(getattr(self, key)) for key in _ATTRIBUTES}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Runner) and (self.name, self.mapping) == (other.name, other.mapping)

    def __hash__(self) -> int:
        return hash(self.name)


def _default(attribute: str) -> Any:
    return _plain(getattr(RunnerSettings, attribute, None))


def _plain(value: Any) -> Any:
    return value.mapping if isinstance(value, Typed) else tuple(value) if isinstance(value, list) else value
