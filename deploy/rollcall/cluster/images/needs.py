"""Notes in a cache which runs folders have queued jobs for its items, so that every project can find those jobs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from rollcall.cluster.host.records import Damaged, create_record, names_in, read_record
from rollcall.cluster.images.container import Container, container_of
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.config.team import make_shared
from rollcall.spec import UserError
from rollcall.spec.fingerprints import hash_of_json


def note_needs(store: Store, batch: Batch) -> None:
    with contextlib.suppress(OSError, UserError):  # a cache may be read-only; the job reports any other fault
        for container in (container_of(store, batch, image) for image in batch.images):
            need = {"runs": str(store.root), "items": _items(container)}
            if not (note := container.cache / "needs" / f"{hash_of_json(need)[:16]}.json").exists():
                make_shared(note.parent)
                create_record(note, need)


def needed_items(caches: list[Path], own: Store) -> set[str]:
    """Names what pending and running jobs need. Where jobs cannot be seen, all that they ever needed counts."""
    noted: dict[Path, set[str]] = {own.root: set()}
    for note in (cache / "needs" / name for cache in caches for name in names_in(cache / "needs")):
        try:
            need = read_record(note, {"runs": str, "items": list})
        except Damaged as error:
            raise Damaged(f"{error} It says what some project's jobs need. Remove it once they have ended.") from error
        if need:
            noted.setdefault(Path(need["runs"]), set()).update(map(str, need["items"]))
    needed: set[str] = set()
    for runs, ever in noted.items():
        try:
            needed.update(_of_active_jobs(Store(runs), ever))
        except (OSError, UserError):
            if runs == own.root:
                raise
            needed |= ever
    return needed


def _of_active_jobs(store: Store, ever: set[str]) -> Iterator[str]:
    ledger = Ledger(store)
    states = job_states(ledger, list(ledger.jobs.values()))
    if ledger.damaged or any(state.state == "private" for state in states):
        yield from ever
    for claim in {ledger.claims[state.job.id][0] for state in states if state.active}:
        batch = claim.folder.read()
        # Its cache-dir may name a variable that only its submitter has set, and the items' names do not depend on it.
        runner = Runner(batch.runner.name, {**batch.runner.mapping, "cache-dir": None})
        batch = dataclasses.replace(batch, runner=runner)
        yield from (item for image in batch.images for item in _items(container_of(store, batch, image)))


def _items(container: Container) -> list[str]:
    return [container.squash_file.name, container.overlay.name]
