"""Adds up what jobs have used, for `rollcall usage` and for the report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from rollcall.config.users import user_name
from rollcall.evidence.usage import attempts_of, files_below
from rollcall.spec import JobSpec, RunFolder
from rollcall.wording import plural

_MOST_NAMED = 8


@dataclass(frozen=True)
class Used:
    """Adds up the jobs of one sweep, entry or user, or describes one job."""

    name: str
    label: str  # a sweep's names, or a job's key and settings
    jobs: int  # that have a run folder
    attempts: int
    hours: float  # that the attempts ran, whatever their GPUs
    gpu_hours: float
    disk_bytes: int  # a file that several of the jobs share counts once

    @property
    def text(self) -> str:
        spent = f"{self.gpu_hours:,.2f} GPU-hours" if self.gpu_hours else f"{clock_text(self.hours)} without GPUs"
        return f"{spent} in {plural(self.attempts, 'attempt')}, " * bool(self.attempts) + size_text(self.disk_bytes)


class JobUse:
    """Measures one run folder."""

    def __init__(self, folder: RunFolder, spec: JobSpec) -> None:
        self.key, self.gpus, self.attempts = spec.key, spec.gpus, attempts_of(folder)
        self.own: Counter[str] = Counter()  # by user, the bytes of the files that have no other link
        self.linked: dict[tuple[int, int], tuple[str, int]] = {}  # the others' owners and bytes
        for file in files_below(folder.root):
            if file.links > 1:
                self.linked[file.identity] = user_name(file.uid), file.size
            else:
                self.own[user_name(file.uid)] += file.size

    @property
    def figures(self) -> dict[str, float | None]:
        used = added_up("", [self])
        return {"gpu_hours": used.gpu_hours if self.attempts else None, "disk_bytes": used.disk_bytes}

    @property
    def users(self) -> list[str]:
        """Lists who ran it."""
        return list(dict.fromkeys(attempt.user for attempt in self.attempts))


def added_up(name: str, jobs: Collection[JobUse], label: str = "", user: str | None = None) -> Used:
    """Sums the jobs' hours and disk. With `user`, only the attempts that they ran and the files that they own count."""
    attempts = [(job.gpus, each.seconds / 3600) for job in jobs for each in job.attempts if user in (None, each.user)]
    linked = {file: size for job in jobs for file, (owner, size) in job.linked.items() if user in (None, owner)}
    disk = sum(linked.values()) + sum(job.own[user] if user else job.own.total() for job in jobs)
    hours, gpu_hours = sum(each for _, each in attempts), sum(gpus * each for gpus, each in attempts)
    return Used(name, label, len(jobs), len(attempts), hours, gpu_hours, disk)


def by_entry(jobs: Iterable[JobUse]) -> list[Used]:
    groups = defaultdict(list)
    for job in jobs:
        groups[job.key].append(job)
    return costliest_first(added_up(key, its) for key, its in groups.items())


def by_user(jobs: Iterable[JobUse]) -> list[Used]:
    groups = defaultdict(list)
    for job in jobs:
        for user in {*job.users, *job.own, *(owner for owner, _ in job.linked.values())}:
            groups[user].append(job)
    return costliest_first(added_up(user, its, user=user) for user, its in groups.items())


def costliest_first(rows: Iterable[Used]) -> list[Used]:
    return sorted(rows, key=lambda row: (-row.gpu_hours, -row.hours, row.name))


def usage_lines(jobs: Collection[JobUse]) -> list[str]:
    """Words the total, and its shares where there are several entries or users."""
    lines = [f"Used: {added_up('', jobs).text} of disk."] if jobs else []
    for kind, rows in (("entry", by_entry(jobs)), ("user", by_user(jobs))):
        if len(rows) > 1:
            lines += [f"Of that, {kind} {row.name}: {row.text}." for row in rows[:_MOST_NAMED]]
    return lines


def clock_text(hours: float) -> str:
    minutes, seconds = divmod(round(hours * 3600), 60)
    return f"{minutes // 60:,} h {minutes % 60:02} min" if minutes >= 60 else f"{minutes} min {seconds:02} s"


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:,.{1 if power > 1 else 0}f} {'KMGT'[power - 1]}iB"
