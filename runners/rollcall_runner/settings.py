"""Typed views of a job's settings. Each part of the runner declares the few that it needs as a dataclass."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def pick(kind: type[T], settings: Mapping[str, Any]) -> T:
    """Build `kind` from the settings that its fields name: `max_response_len` is `max-response-len`."""
    keys = {field.name: field.name.replace("_", "-") for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: settings[key] for name, key in keys.items() if key in settings})
