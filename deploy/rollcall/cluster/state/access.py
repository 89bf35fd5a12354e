"""Finds, before anything is queued, where this user could not write what a job must."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from rollcall.cluster.state.ledger import Ledger
from rollcall.config.users import user_name
from rollcall.spec import RunFolder, UserError
from rollcall.spec.claims import claims_folder


def require_access(ledger: Ledger, job_ids: Iterable[str]) -> None:
    """Refuses a runs folder, or a teammate's unfinished run in it, that only its owner can add to."""
    store = ledger.store
    _require(store.root, [store.root, store.ledger.parent, store.ledger, store.batches, store.snapshots, store.files])
    for job_id in job_ids:
        folder, claim = store.run(job_id), ledger.claim_of(job_id)
        if folder.root.exists() and {folder.root.stat().st_uid, claim.uid if claim else os.getuid()} != {os.getuid()}:
            _require(folder.root, _written_on_resume(folder))


def _written_on_resume(folder: RunFolder) -> Iterator[Path]:
    yield from (folder.root, folder.logs, claims_folder(folder).parent, claims_folder(folder))
    yield from (folder.samples, folder.checkpoints, folder.sinks, *folder.checkpoints.glob("step-*"))
    yield from (*folder.root.glob("*.jsonl"), *folder.logs.glob("*.*"))


def _require(top: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        if os.access(path, os.F_OK) and not os.access(path, os.W_OK) and (uid := path.stat().st_uid) != os.getuid():
            name = shlex.quote(str(top))
            raise UserError(
                f"{path} is {user_name(uid)}'s, and you cannot write to it. Nothing was queued. Its owner can open it "
                f"with `chmod -R g+w {name}`, if you are in its group. ROLLCALL_RUNS names a runs folder of your own."
            )
