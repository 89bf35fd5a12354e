"""Writes ledger entries as submissions do, without their batches' contents."""

import json
import os


def write_entry(store, number, sweep, described, queued, uid=None, retry=False):
    """`described` are the jobs that no earlier entry has."""
    batch = f"b{number:011x}"
    entry = {"version": 1, "created": 1e9 + number, "uid": os.getuid() if uid is None else uid, "retry": retry}
    entry |= {"submitter": {"host": "gone", "pid": 1, "birth": None}, "sweep": sweep}
    entry["jobs"] = [[job_id, "tiny-bf16-site-vllm", f"seed={job_id}", 3, job_id] for job_id in described]
    entry["batches"] = [{"name": batch, "executor": "local", "jobs": queued}] if queued else []
    if queued:
        (store.batches / batch).mkdir(parents=True)
        (store.batches / batch / "batch.json").write_text("{}")
        (store.batches / batch / "receipt.json").write_text('{"version": 1, "void": false}')
    store.ledger.mkdir(parents=True, exist_ok=True)
    (store.ledger / f"{number:08}.json").write_text(json.dumps(entry))
