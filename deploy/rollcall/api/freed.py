"""Remembers whose last checkpoint `clean` has freed, so that their steps are never trained again unasked."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rollcall.api.dialogue import Dialogue
from rollcall.cluster.host.records import Damaged, names_in, read_record, replace_record
from rollcall.cluster.state.inheritance import saved_steps
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.config.team import make_shared
from rollcall.spec import JobSpec, UserError
from rollcall.spec.claims import claim_numbers
from rollcall.spec.lineage import parent_of
from rollcall.sweep import edits
from rollcall.sweep.identity import Identity
from rollcall.wording import first_lines, plural

_MOST_SHOWN = 10


def note_freed(store: Store, job_id: str, step: int) -> None:
    make_shared(store.freed)
    replace_record(store.freed / f"{job_id}.json", {"step": step, "attempts": len(claim_numbers(store.run(job_id)))})


def confirm_restarts(ledger: Ledger, specs: Sequence[JobSpec], dialogue: Dialogue) -> None:
    if not (lines := list(_restarts(ledger, specs))):
        return
    fact = f"{plural(len(lines), 'job')} would train steps again, since `rollcall clean` has freed their checkpoints:"
    if not dialogue.ask(
        "\n  ".join([fact, *first_lines(lines, _MOST_SHOWN)]) + "\nGo on?", "Pass --yes, or select fewer jobs."
    ):
        raise UserError("Nothing was queued.")


def _restarts(ledger: Ledger, specs: Sequence[JobSpec]) -> Iterator[str]:
    """Finds the jobs that were freed themselves, or that differ from such a one only in their length."""
    store, stored, freed = ledger.store, StoredSpecs(ledger), defaultdict(list)
    keys = {spec.key for spec in specs}
    for job_id in (name.removesuffix(".json") for name in names_in(store.freed)):
        with contextlib.suppress(Damaged, OSError):
            record = read_record(store.freed / f"{job_id}.json", {"step": int, "attempts": int})
            is_near = job_id in ledger.jobs and ledger.jobs[job_id].key in keys
            has_run_since = record and record["attempts"] != len(claim_numbers(store.run(job_id)))
            if record and is_near and not has_run_since and (old := stored.get(job_id)):
                freed[_but_for_length(old)].append((record["step"], job_id))
    for spec in specs if freed else ():
        step, job_id = max(freed.get(_but_for_length(spec), ()), default=(0, ""))
        link = parent_of(spec)
        begins = max([*saved_steps(store.run(spec.id)), (link.step or step) if link and link.how != "chained" else 0])
        if begins < step <= (spec.setting("steps") or step):
            of = "" if job_id == spec.id else f", which {job_id} has made"
            yield f"{spec.id} {spec.key}: steps {begins + 1} to {step}{of}"


def _but_for_length(spec: JobSpec) -> str:
    settings = edits.stated_settings(Identity.of(spec))
    return repr([spec.key, spec.name, sorted(item for item in settings.items() if item[0] not in edits.LENGTHS)])
