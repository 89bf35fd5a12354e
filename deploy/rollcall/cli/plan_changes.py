"""Sums up what a change does to the jobs, for a terminal or for a pull request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rollcall.api.planning import Plan
from rollcall.checks.comparison import Comparison
from rollcall.fit.memory import GIB
from rollcall.markdown import code_span, table
from rollcall.sweep.job import Job
from rollcall.sweep.pairing import CHANGE_KINDS, JobChange
from rollcall.wording import plural, printable

_MOST_CAUSES = 50
_MOST_KEYS = 8
_MOST_JOBS = 500  # GitHub refuses a step's summary of over 1 MiB


def as_text(plan: Plan, comparison: Comparison) -> Iterator[str]:
    yield f"\n{_headline(plan, comparison, printable(comparison.base))}"
    groups = _by_cause(comparison.changes)
    for (kind, causes), jobs in groups[:_MOST_CAUSES]:
        entries = plural(len({job.spec.key for job in jobs}), "entry", "entries")
        yield printable(
            f"  {kind}: {'; '.join(causes)} ({plural(len(jobs), 'job')} of {entries}, {_hours(jobs)} GPU-hours)"
        )
    yield from _rest(groups, _MOST_CAUSES, "  and {} more")
    yield from filter(None, [comparison.caveat and printable(comparison.caveat)])


def as_markdown(plan: Plan, comparison: Comparison) -> str:
    parts = [f"**rollcall plan**: {_headline(plan, comparison, code_span(comparison.base))}"]
    parts += [code_span(comparison.caveat)] if comparison.caveat else []
    groups = _by_cause(comparison.changes)
    changed = [each for each in comparison.changes if each.kind != "kept"]
    if not changed:
        return "\n\n".join(parts)
    sizes = ["GPU-hours", "GiB per GPU", "GiB per host"]
    rows = [
        [kind, _spans(causes), _keys(jobs), f"{len(jobs):,}", _hours(jobs), *_memory(jobs)]
        for (kind, causes), jobs in groups[:_MOST_CAUSES]
    ]
    parts += [table(["change", "cause", "entries", "jobs", *sizes], rows), *_rest(groups, _MOST_CAUSES, "And {} more.")]
    rows = [
        [each.kind, code_span(each.job.title), _spans(each.causes), _hours([each.job]), *_memory([each.job])]
        for each in changed[:_MOST_JOBS]
    ]
    parts += [
        f"<details><summary>{plural(len(changed), 'job')}</summary>",
        table(["change", "job", "cause", *sizes], rows),
    ]
    parts += [*_rest(changed, _MOST_JOBS, "And {} more, which `rollcall plan --base` lists."), "</details>"]
    if unfit := sum(bool(each.job.fit and each.job.fit.shortfall()) for each in changed if each.kind != "removed"):
        parts.append(f"**{plural(unfit, 'job')} cannot fit.** `rollcall check` gives the sum, and settings that would.")
    return "\n\n".join(parts)


def _headline(plan: Plan, comparison: Comparison, base: str) -> str:
    jobs = {kind: [each.job for each in comparison.changes if each.kind == kind] for kind in CHANGE_KINDS}
    counts = ", ".join(f"{len(its):,} {kind}" for kind, its in jobs.items())
    new = jobs["added"] + jobs["invalidated"]
    left = f", of which {plan.hours_left(new):,.1f} are left to run" if any(job.id in plan.done for job in new) else ""
    return f"Since {base}: {counts}. The change costs at most {_hours(new)} GPU-hours{left}."


def _by_cause(changes: Iterable[JobChange]) -> list[tuple[tuple[str, tuple[str, ...]], list[Job]]]:
    """Groups the changed jobs by kind and cause. Within each kind, the costliest cause comes first."""
    groups: dict[tuple[str, tuple[str, ...]], list[Job]] = {}
    for each in changes:
        if each.kind != "kept":
            groups.setdefault((each.kind, each.causes), []).append(each.job)
    return sorted(groups.items(), key=lambda group: (group[0][0], -sum(job.gpu_hours for job in group[1])))


def _rest(items: Sequence[object], shown: int, text: str) -> list[str]:
    return [text.format(f"{len(items) - shown:,}")] if len(items) > shown else []


def _hours(jobs: Iterable[Job]) -> str:
    return f"{sum(job.gpu_hours for job in jobs):,.1f}"


def _memory(jobs: Iterable[Job]) -> list[str]:
    """Gives the most that one of the jobs needs."""
    if not (fits := [job.fit for job in jobs if job.fit]):
        return ["-", "-"]
    return [f"{max(fit.gpu_bytes for fit in fits) / GIB:.1f}", f"{max(fit.host_bytes for fit in fits) / GIB:.0f}"]


def _keys(jobs: list[Job]) -> str:
    keys = list(dict.fromkeys(job.spec.key for job in jobs))
    return " ".join([_spans(keys[:_MOST_KEYS]), *_rest(keys, _MOST_KEYS, "and {} more")])


def _spans(texts: Iterable[str]) -> str:
    return ", ".join(map(code_span, texts))
