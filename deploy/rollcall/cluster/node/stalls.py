"""Notices that a running job has stopped making progress, and asks its ranks where they are."""

from __future__ import annotations

import time
from contextlib import suppress

from rollcall.cluster.state.failures import Failure, failure
from rollcall.fit.limits import rank_count
from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.meeting import Meeting

_START_UP_S = 3600  # more for the first step, which waits for a download, for vLLM and for compilers
_ANSWER_S = 10
_NAMED_RANKS = 8


class StallWatch:
    """Watches a job for progress: a new step, a growing checkpoint, or an engine that logs its work."""

    def __init__(self, folder: RunFolder, minutes: float) -> None:
        self._folder, self._least_s = folder, minutes * 60
        self._first = self._last = self._sizes()
        self._looked = time.monotonic()
        self._idle_s = self._longest_s = 0.0

    def stalled_s(self) -> float | None:
        """Returns the seconds without progress once they exceed the limit, and None before.

        Call it about every second.
        """
        every_s = min(self._least_s / 4, 20)
        if (passed_s := time.monotonic() - self._looked) < every_s:
            return None
        self._looked += passed_s
        self._idle_s += min(passed_s, every_s + 1)  # any more, and the whole job was suspended
        has_stepped = self._last[0] > self._first[0]
        if (sizes := self._sizes()) != self._last:
            self._longest_s = max(self._longest_s, self._idle_s if has_stepped else 0)
            self._first = min(self._first, sizes)  # a resumed job first cuts its metrics back
            self._last, self._idle_s = sizes, 0.0
        elif self._idle_s > max(self._least_s, 3 * self._longest_s) + (0 if has_stepped else _START_UP_S):
            return self._idle_s
        return None

    def _sizes(self) -> tuple[int, int]:
        """Returns the size of metrics.jsonl, and the total size of the engines' logs and the checkpoints."""
        metrics = rest = 0
        with suppress(OSError):
            metrics = self._folder.metrics.stat().st_size
        with suppress(OSError):  # an old checkpoint may be going
            logs = self._folder.logs
            files = (*logs.glob("vllm*.log"), *logs.glob("script*.log"), *self._folder.checkpoints.glob("*/*"))
            rest = sum(file.stat().st_size for file in files)
        return metrics, rest


def explain_stall(spec: JobSpec, meeting: Meeting, idle_s: float) -> Failure:
    """Collects stack dumps, so call it while the ranks live. A silent rank is named first, and then a busy one."""
    meeting.post("stalled")
    ranks, deadline = range(rank_count(spec)), time.monotonic() + _ANSWER_S
    while {f"place-{rank}" for rank in ranks} - meeting.subjects() and time.monotonic() < deadline:
        time.sleep(0.2)
    groups: dict[tuple[int, str], list[str]] = {}
    for rank in ranks:
        if note := meeting.read(f"place-{rank}"):
            doing = (2, f"waiting for others at {note['place']}") if note["waits"] else (1, f"at {note['place']}")
        else:
            doing = (0, "no answer, so frozen or never started")
        node = f" (node {rank * spec.nodes // len(ranks)})" if spec.nodes > 1 else ""
        groups.setdefault(doing, []).append(f"{rank}{node}")
    ordered = sorted(groups.items(), key=lambda group: (group[0][0], len(group[1])))
    lines = [f"rank {_some(members)}: {text}" for (_, text), members in ordered]
    return failure("stall", f"No progress for {idle_s / 60:.1f} minutes; {lines[0]}.", "\n".join(lines[1:]))


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED_RANKS
    return ", ".join(names[:_NAMED_RANKS]) + (f" and {more} more" if more > 0 else "")
