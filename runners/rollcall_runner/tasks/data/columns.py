"""Guesses which of a row's columns a setting should name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rollcall_runner.tasks.data.rows import column_name

# What public data sets and other trainers' scripts call them, the likeliest first.
_USUAL = {
    "prompt-key": ("prompt", "question", "problem", "messages", "query", "instruction"),
    "answer-key": ("answer", "reward_model.ground_truth", "ground_truth", "reference_answer", "label", "solution"),
}


def fix_for_column(row: Mapping[str, Any], setting: str) -> str:
    inner = (f"{name}.{key}" for name, value in row.items() if isinstance(value, dict) for key in value)
    present = {column_name(str(name)): name for name in (*row, *inner)}
    if usual := next((present[name] for name in map(column_name, _USUAL[setting]) if name in present), None):
        return f"Set `data.{setting}: {usual}`, if that is the {setting.removesuffix('-key')}."
    return f"Add it, or set `data.{setting}`."
