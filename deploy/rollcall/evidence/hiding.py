"""Keeps secrets out of verdicts and reports, which may quote a job that was lost before it could mask its own files."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from rollcall.checks.secrets import hide_secrets
from rollcall.evidence.run import Run
from rollcall.spec.masking import Masker

T = TypeVar("T")


class Hider:
    """Knows this shell's secret variables, those that the runs' runners pass on, and what looks like a secret."""

    def __init__(self, runs: Iterable[Run], named: Iterable[str] = ()) -> None:
        self._masker = Masker(os.environ, {*named, *(name for run in runs for name in _passed_on(run))})

    def __call__(self, value: T) -> T:
        """Returns a copy with every text masked. Call it before a text is cut short or escaped."""
        return cast(T, self._hidden(value))

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return hide_secrets(self._masker.text(value))
        if isinstance(value, dict):
            return {key: self._hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hidden(item) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **self._hidden(vars(value)))
        return value


def _passed_on(run: Run) -> list[str]:
    runner = run.spec.provenance.get("runner")
    names = runner.get("env") if isinstance(runner, dict) else None
    return [str(name) for name in names] if isinstance(names, list) else []
