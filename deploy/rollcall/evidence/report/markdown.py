"""Writes the report for a pull request: verdicts and jobs, cut to what a comment can hold."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rollcall.evidence.report.content import Content, Judgement
from rollcall.evidence.report.table import cell, used_figures
from rollcall.markdown import backticks, table
from rollcall.wording import one_line, plural, without_end

_MOST_JOBS, _MOST_COMPARISONS, _MOST_COMPLETIONS, _LONGEST_CELL = 40, 4, 4, 300
_MOST_CHARACTERS = 60_000  # GitHub takes 65,536
_MARKS = {"pass": "✅ pass", "fail": "❌ fail", "inconclusive": "❔ inconclusive", "note": ""}
_HARMLESS = re.compile(
    r"(?:[^\W_]|(?<=[^\W_])_(?=[^\W_])|[ ,;%+=/'→×().\-]|:(?= )|\[(?=[-+]\d)|(?<=[\d%])\](?![(\[]))*"
)


def as_markdown(content: Content) -> str:
    blocks = [f"## Rollcall: {text(content.title)}", f"{plural(len(content.jobs), 'job')}: {text(content.tally)}"]
    blocks += map(text, content.usage)
    for judgement in content.judgements:
        blocks += _judgement(judgement)
    for each in content.halvings:
        blocks += [f"### Halving of {text(each.scenario)}", text(each.summary), f"By the {text(each.measure)}."]
        blocks.append(table(each.headings, (map(text, row) for row in each.rows[:_MOST_JOBS])))
    blocks += [*_symptoms(content), *_learning(content), *_jobs(content), *_lineage(content), *_completions(content)]
    kept, size = [], 0
    for block in blocks:
        if (size := size + len(block) + 2) > _MOST_CHARACTERS:
            kept.append("The rest is in report.html.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def text(value: str) -> str:
    """Returns text that Markdown shows as it is, in a code span if it could be markup, a link or a mention."""
    value = without_end(one_line(value), _LONGEST_CELL)
    if _HARMLESS.fullmatch(value) and "www." not in value.lower():
        return value
    fence = backticks(value)
    return f"{fence} {value} {fence}"


def _judgement(judgement: Judgement) -> Iterator[str]:
    report = judgement.report
    kind = f"{_MARKS[report.verdict]}: {text(report.kind)} gate" if judgement.is_gate else "Evaluations"
    yield f"### {kind} of {text(judgement.scenario)}"
    yield f"Candidate {text(report.candidate)} against {text(report.baseline)}. Decided by:"
    yield "\n".join(f"- {text(ground)}" for ground in report.grounds)
    yield from filter(None, [judgement.caveat])
    comparisons = sorted(report.comparisons, key=lambda each: each.verdict == "pass")
    for comparison in comparisons[:_MOST_COMPARISONS]:
        if comparison.title:
            yield f"With {text(comparison.title)}:"
        rows = ([_MARKS[c.verdict], text(c.name), text(c.figures), text(c.rule)] for c in comparison.conditions)
        yield table(["", "condition", "figures", "rule"], rows)
    if len(comparisons) > _MOST_COMPARISONS:
        yield f"And {plural(len(comparisons) - _MOST_COMPARISONS, 'more comparison')} in report.html."


def _symptoms(content: Content) -> Iterator[str]:
    for number, (advice, cases, more) in enumerate(content.sicknesses):
        yield from ["### Symptoms"] * (not number)
        rows = (map(text, [job.id, job.label, each.text, each.figures]) for job, each in cases)
        yield table(["job", "settings", "symptom", "figures"], rows)
        yield f"And {more:,} more in jobs.csv. " * bool(more) + advice


def _learning(content: Content) -> Iterator[str]:
    if content.learning:
        yield "### Did training help?"
        rows = (map(text, [", ".join(each.jobs), each.arm, each.text]) for each in content.learning)
        yield table(["jobs", "arm", "paired by problem and seed, at a risk of 5% over all arms"], rows)


def _jobs(content: Content) -> Iterator[str]:
    jobs, figures = content.troubled_first, used_figures(content.jobs)
    rows = (
        map(text, [job.id, job.key, job.label, job.state, *(cell(job, name) for name in figures), job.note])
        for job in jobs[:_MOST_JOBS]
    )
    yield "### Jobs"
    yield table(["job", "key", "settings", "state", *figures.values(), "note"], rows)
    if len(jobs) > _MOST_JOBS:
        yield f"And {plural(len(jobs) - _MOST_JOBS, 'more job')} in jobs.csv."


def _lineage(content: Content) -> Iterator[str]:
    if jobs := [job for job in content.jobs if job.lineage][:_MOST_JOBS]:
        yield "### Lineage"
        yield table(["job", "settings", "history"], (map(text, [job.id, job.label, job.lineage]) for job in jobs))


def _completions(content: Content) -> Iterator[str]:
    if shown := content.completions[:_MOST_COMPLETIONS]:
        rows = (map(text, [each.arm, f"{each.reward:.3g}", each.prompt, each.text]) for each in shown)
        yield "### Sample completions"
        yield table(["arm", "reward", "prompt", "completion"], rows)
