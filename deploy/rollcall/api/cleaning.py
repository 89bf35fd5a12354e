"""Finds the checkpoints and compile caches that are no longer needed, and frees them.

Results, metrics, samples, logs and trained models are never touched. So a finished job stays finished, and its bundle,
which lists no checkpoint to resume from, stays intact.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rollcall.api.exporting import final_step, is_exported
from rollcall.api.following import Warn, among_all, find_jobs
from rollcall.api.freed import note_freed
from rollcall.cluster.state.inheritance import saved_steps, stored_lineage
from rollcall.cluster.state.lease import is_live
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.state.store import Store
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.config.project import load_project
from rollcall.evidence.usage import files_below
from rollcall.spec import RunFolder, UserError
from rollcall.spec.claims import claim_numbers
from rollcall.spec.compiled import is_private, is_spent
from rollcall.spec.kept_steps import best_step
from rollcall.spec.lineage import lineage_of, of_own_curve, parent_of

Reason = Literal[
    "older",  # the job would not go on from it
    "leftover",  # of a writer that was killed
    "finished",  # the last one of a job that has succeeded
    "stopped",  # what a cancelled, failed, lost or outranked job resumes from
    "best",
    "active",
    "parent",
    "continued",
    "only",  # the job has succeeded, but its model is gone
    "foreign",
    "unused",  # an archive of compile caches that no job has used for long
    "compiled",  # one that a job has
]
_STOPPED = ("cancelled", "failed", "lost", "outranked")
_TO_RESUME = 2  # the one before the newest stands in for a damaged one
_ABANDONED_S = 86_400  # no export takes as long
_NAMED_STEP = re.compile(r"\b([0-9a-f]{12})@([0-9]{1,10})\b")


@dataclass(frozen=True)
class Item:
    job: str  # empty for compile caches, and for what a killed export left
    step: int | None  # None for a leftover and for compile caches
    reason: Reason  # why it can go, or why it stays
    path: Path
    bytes: int = 0  # that its removal frees; a file that is linked elsewhere frees nothing


@dataclass(frozen=True)
class Cleaning:
    removable: list[Item]
    kept: list[Item]
    is_done: bool = False  # whether `removable` has been removed

    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.removable)


def plan_cleaning(root: Path, targets: Sequence[str], finished: bool, stopped: bool, warn: Warn) -> Cleaning:
    """Sorts the checkpoints of `targets`, or of all jobs, into those that can go and those that stay."""
    if stopped and not targets:
        raise UserError("--stopped gives up unfinished work, so name its sweeps or jobs. '*' names all.")
    if targets:
        ledger, jobs = find_jobs(root, among_all(targets), warn)
    else:
        jobs = list((ledger := Ledger(Store.of_project(root))).jobs.values())
    states = {state.job.id: state for state in job_states(ledger, list(ledger.jobs.values()))}
    needs = _Needs(root, ledger, states.values())
    items = [item for job in jobs for item in _items(ledger, states[job.id], needs)]
    items += [] if targets else [*_abandoned_exports(ledger.store), *_compile_caches(ledger.store)]
    items = [item if _is_own(item.path) else replace(item, reason="foreign") for item in items]
    going = {"older", "leftover", "unused", *["finished"] * finished, *["stopped"] * stopped}
    removable = [item for item in items if item.reason in going]
    kept = sorted((item for item in items if item.reason not in going), key=lambda item: item.reason != "finished")
    sized = _sized([*removable, *kept])
    return Cleaning(sized[: len(removable)], sized[len(removable) :])


def clean(root: Path, shown: Cleaning, targets: Sequence[str], finished: bool, stopped: bool, warn: Warn) -> Cleaning:
    """Removes what was `shown`, as far as it can still go: a job may have been queued while the user was reading."""
    now, agreed = plan_cleaning(root, targets, finished, stopped, lambda _: None), {i.path for i in shown.removable}
    removed = []
    for item in _sized([item for item in now.removable if item.path in agreed]):
        try:  # a kill must not leave half a checkpoint under its name
            if item.reason == "unused":
                item.path.unlink()
            else:
                shutil.rmtree(item.path.rename(item.path.with_name(f".{os.urandom(4).hex()}.partial")))
            removed.append(item)
        except OSError as error:
            warn(f"{item.path} could not be removed ({error.strerror}). Clean again later.")
            continue
        if item.step and item.reason in ("finished", "stopped"):  # only now, since the disk may have been full
            note_freed(Store.of_project(root), item.job, item.step)
    return Cleaning(removed, now.kept, is_done=True)


class _Needs:
    """Knows the checkpoints that other jobs are yet to go on from. One that has begun has its own links to them."""

    def __init__(self, root: Path, ledger: Ledger, states: Iterable[JobState]) -> None:
        self.specs = StoredSpecs(ledger)
        self._steps: set[tuple[str, int | None]] = set(_named_in_configs(root))  # None stands for the newest
        self._unseen_keys = set()  # of jobs that may be waiting for one of their entry
        for state in (each for each in states if each.state != "succeeded"):
            spec = self.specs.get(state.job.id)
            if not spec and (state.active or state.state == "private"):
                self._unseen_keys.add(state.job.key)
            elif spec and (link := parent_of(spec)) and link.how != "chained" and not _has_inherited(ledger, spec.id):
                self._steps.add((link.job, link.step))

    def has(self, state: JobState, step: int, is_newest: bool) -> bool:
        awaits_newest = (state.job.id, None) in self._steps or state.job.key in self._unseen_keys
        return (state.job.id, step) in self._steps or (is_newest and awaits_newest)


def _has_inherited(ledger: Ledger, job_id: str) -> bool:
    with contextlib.suppress(UserError):
        return bool(stored_lineage(ledger.store.run(job_id)))
    return False


def _named_in_configs(root: Path) -> Iterator[tuple[str, int]]:
    """Finds each JOB@STEP of a `from`, submitted or not. It searches the text, which need not be valid just now."""
    project = load_project(root)
    for path in project.master_paths:
        text = (project.read(path) or b"").decode(errors="replace")
        yield from ((job_id, int(step)) for job_id, step in _NAMED_STEP.findall(text))


def _items(ledger: Ledger, state: JobState, needs: _Needs) -> Iterator[Item]:
    job_id, folder = state.job.id, ledger.store.run(state.job.id)
    if state.state == "private" or not folder.checkpoints.is_dir():
        return
    every = saved_steps(folder)
    saved = {step: path for step, path in every.items() if not path.is_symlink()}
    claim = ledger.claims.get(job_id, (None, 0))[0]
    if (claim and not claim.is_own) or _may_run(folder, state):
        reason: Reason = "foreign" if claim and not claim.is_own else "active"
        yield from (Item(job_id, step, reason, path) for step, path in saved.items())
        return
    yield from (Item(job_id, None, "leftover", path) for path in _partials(folder.checkpoints))
    final, best, spec = final_step(folder), _best(folder), needs.specs.get(job_id)
    newest = sorted(every)[-_TO_RESUME:]
    if final and newest and _looks_whole(every[newest[-1]]):
        newest = newest[-1:]
    links = [*of_own_curve(lineage_of(spec)), *filter(None, [parent_of(spec)])] if spec else []
    can_start_over = bool(spec) and all(link.how in ("extended", "chained") for link in links)
    for step, path in saved.items():
        if needs.has(state, step, step == newest[-1]):
            reason = "parent"
        elif step in (best or saved) and step != final and not is_exported(ledger.store, job_id, step, path):
            reason = "best"
        elif step not in newest:
            reason = "older"
        elif state.state == "succeeded":
            reason = "finished" if final else "only"
        else:
            reason = "stopped" if can_start_over else "continued"
        yield Item(job_id, step, reason, path)


def _may_run(folder: RunFolder, state: JobState) -> bool:
    """Says whether an attempt of the job may still run."""
    has_ended = state.state in ("succeeded", *_STOPPED) and not state.in_slurm
    # An attempt that Slurm has given up may still be writing.
    return not has_ended or any(is_live(folder, number) for number in claim_numbers(folder))


def _best(folder: RunFolder) -> list[int | None]:
    """Lists the job's best step. The list is empty if the metrics are damaged, since any step may then be the best."""
    try:
        return [best_step(folder.read_metrics())]
    except UserError:
        return []


def _looks_whole(checkpoint: Path) -> bool:
    """Says whether a checkpoint's files have their recorded sizes. Checking their checksums would take hours."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads((checkpoint / "progress.json").read_bytes()).get("files", {})
        return all((checkpoint / name).stat().st_size == entry["bytes"] for name, entry in files.items())
    return False


def _partials(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(".*partial") if path.is_dir() and not path.is_symlink())


def _abandoned_exports(store: Store) -> list[Item]:
    old = (path for path in _partials(store.exports) if time.time() - path.stat().st_mtime > _ABANDONED_S)
    return [Item("", None, "leftover", path) for path in old]


def _compile_caches(store: Store) -> list[Item]:
    items = []
    with contextlib.suppress(OSError):
        for path in sorted(store.own_compiled.iterdir()) if is_private(store.own_compiled.lstat()) else ():
            with contextlib.suppress(FileNotFoundError):  # a job has just renamed it
                items.append(Item("", None, "unused" if is_spent(path) else "compiled", path))
    return items


def _is_own(path: Path) -> bool:
    return all(file.uid == os.getuid() for file in files_below(path))


def _sized(items: list[Item]) -> list[Item]:
    """Gives each item the bytes that its removal frees. A hard-linked file counts for the item with its last link."""
    seen: Counter[tuple[int, int]] = Counter()
    sized = []
    for item in items:
        size = 0
        for file in files_below(item.path):
            seen[file.identity] += 1
            size += file.size * (seen[file.identity] == file.links)
        sized.append(replace(item, bytes=size))
    return sized
