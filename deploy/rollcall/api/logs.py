"""Reads jobs' logs in blocks, so that a log of any size takes little memory."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rollcall.api.following import Warn, poll
from rollcall.cluster.host.tails import LineReader, tail
from rollcall.cluster.state.ledger import JobInfo, Ledger


def read_logs(
    ledger: Ledger, jobs: list[JobInfo], node: int, follow: bool, warn: Warn, last: int | None = None
) -> Iterator[tuple[str, str | None]]:
    """Yields job ids with blocks of lines, with secrets masked. A job without a log comes once, with None."""
    paths = {job.id: ledger.store.log(job.id, node) for job in jobs}
    readers = {job_id: _reader(path, last) for job_id, path in paths.items()}
    for states in poll(ledger, jobs, warn) if follow else ():
        for state in states:
            job_id = state.job.id
            if state.state != "pending" and job_id in readers:
                yield from _masked(ledger, job_id, readers[job_id].new_blocks(to_the_end=not state.active))
                if not state.active and _has_text(paths[job_id]):
                    del readers[job_id]
    for job_id, reader in readers.items():
        if _has_text(paths[job_id]):
            yield from _masked(ledger, job_id, reader.new_blocks(to_the_end=True))
        elif not node and (path := _executor_log(ledger, job_id)) and _has_text(path):
            yield from _masked(ledger, job_id, _reader(path, last).new_blocks(to_the_end=True))
        else:
            yield job_id, None


def _reader(path: Path, last: int | None) -> LineReader:
    reader = LineReader(path)
    if last is not None:
        reader.skip_to_last(last)
    return reader


def _has_text(path: Path) -> bool:
    return bool(tail(path, 1))


def _masked(ledger: Ledger, job_id: str, blocks: Iterator[str]) -> Iterator[tuple[str, str]]:
    return ((job_id, ledger.masker_of(job_id).text(block)) for block in blocks)


def _executor_log(ledger: Ledger, job_id: str) -> Path | None:
    """Finds the scheduler's log, which is all there is of a job that died before its own log began."""
    claim, index = ledger.claims.get(job_id, (None, 0))
    return claim.folder.executor_log(index) if claim else None
