"""Builds the report's table for one `halving`."""

from __future__ import annotations

from typing import NamedTuple


class HalvingTable(NamedTuple):
    scenario: str
    measure: str  # what the arms were ranked by
    summary: str  # who won, how many stopped, and what that saved
    headings: list[str]
    rows: list[list[str]]  # one for each arm, those that got furthest first
