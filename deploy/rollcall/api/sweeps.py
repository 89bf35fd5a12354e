"""Lists the sweeps of a runs folder, and names them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from rollcall.api.dialogue import Dialogue
from rollcall.cluster.state.excerpt import ledger_for
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.names import give_name, namings
from rollcall.cluster.state.outdated import with_outdated
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.store import Store
from rollcall.config.users import user_name
from rollcall.spec import State


@dataclass(frozen=True)
class PastSweep:
    """Describes a sweep, with its jobs' states as they are now."""

    id: str  # such as sweep-3
    names: list[str]  # those that `submit --name` gave it, and that have not moved to a later sweep
    submitted: datetime | None  # None where its entry in the ledger is lost
    user: str | None
    is_retry: bool
    keys: list[str]
    jobs: list[str]
    states: dict[State, int]


def list_sweeps(root: Path, last: int | None = None) -> list[PastSweep]:
    """Lists the `last` sweeps, or all, oldest first."""
    store = Store.of_project(root)
    ledger = ledger_for(store, (), last) if last else Ledger(store)
    sweeps = dict(list(ledger.sweeps.items())[-(last or 0) :])
    jobs = [ledger.jobs[job_id] for job_id in dict.fromkeys(each for ids in sweeps.values() for each in ids)]
    states = {state.job.id: state.state for state in with_outdated(ledger, job_states(ledger, jobs))}
    names, found = names_of_sweeps(ledger), []
    for sweep, ids in sweeps.items():
        created, user = ledger.origins.get(sweep, (None, None))
        found.append(
            PastSweep(
                id=sweep,
                names=names.get(sweep, []),
                submitted=None if created is None else datetime.fromtimestamp(int(created)).astimezone(),
                user=user or (user_name(ledger.owners[sweep]) if sweep in ledger.owners else None),
                is_retry=sweep in ledger.retries,
                keys=list(dict.fromkeys(ledger.jobs[job_id].key for job_id in ids)),
                jobs=ids,
                states=dict(Counter(states[job_id] for job_id in ids)),
            )
        )
    return found


def names_of_sweeps(ledger: Ledger) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for each in sorted(namings(ledger.store)):
        if ledger.is_as_named(each.sweep, each.created):
            found.setdefault(each.sweep, []).append(each.name)
    return found


def name_sweep(ledger: Ledger, sweep: str, name: str, dialogue: Dialogue) -> None:
    """Names a sweep that has just been queued. A failure is only a warning, since its jobs run all the same."""
    before = ledger.sweep_of(name)
    try:
        give_name(ledger.store, name, sweep, ledger.origins.get(sweep, (0.0,))[0])
    except OSError as error:
        dialogue.warn(f"{sweep} could not be named {name} ({error}). Fix that, and submit again with the name.")
    else:
        moved = f" That name no longer selects {before}{'' if ledger.is_own(before) else ' for you'}." if before else ""
        dialogue.tell(f"{sweep} is named {name}.{'' if before == sweep else moved}")
