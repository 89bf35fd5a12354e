"""Defines the options of a submission."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Each field is the option of `rollcall submit` that has the same name, but for a `_` after a keyword."""

    name: str | None = None
    yes: bool = False
    continue_: bool = False
    from_start: bool = False
    keep_finished: bool = False
    rerun_outdated: bool = False
    rerun_failed: bool = False
    cancel_superseded: bool = False
    update_revisions: bool = False
    skip_gate: bool = False
    offline: bool = False
    dry_run: bool = False
