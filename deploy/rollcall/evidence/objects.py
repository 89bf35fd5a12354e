"""Reads a run's JSON and JSONL files, and says where one is damaged."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from rollcall.spec import UserError
from rollcall.spec.shapes import has_shape, newer_format, parse_stored

T = TypeVar("T")
NEWEST_VERSION = 1
FIX_DAMAGE = (
    "Restore the file, or move the job's folder away, which keeps its trained model, and `rollcall retry` the job."
)


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object with its line's number."""
    for number, line in enumerate(complete_lines(path).split(b"\n"), 1):
        if line.strip():
            yield number, _object(line, f"{path}:{number}", NEWEST_VERSION)


def read_object(path: Path, newest: int = NEWEST_VERSION) -> dict[str, Any] | None:
    try:
        return _object(path.read_bytes(), str(path), newest)
    except FileNotFoundError:
        return None


def typed(fields: dict[str, Any], kind: type[T], place: str) -> T:
    import msgspec  # late, since a job's supervisor uses this file too

    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{place}: {error}. {FIX_DAMAGE}") from error


def _object(content: bytes, place: str, newest: int) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = parse_stored(content)
    except ValueError as error:
        raise UserError(f"{place}: this is not JSON ({error}). {FIX_DAMAGE}") from error
    if not has_shape(fields, {"version?": int}):
        raise UserError(f"{place}: this is no record of Rollcall's. {FIX_DAMAGE}")
    if fields.get("version", 0) > newest:
        raise UserError(newer_format(place))
    return fields


def complete_lines(path: Path) -> bytes:
    """Returns a file's bytes without a last line that is still being written. A missing file is empty."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return b""
    return content if content.endswith(b"\n") else content[: content.rfind(b"\n") + 1]
