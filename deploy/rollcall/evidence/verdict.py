"""Holds a gate's conditions with their figures, and derives the verdict from them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from rollcall.evidence.figures import json_safe
from rollcall.evidence.intervals import Interval
from rollcall.spec.settings import GateKind
from rollcall.wording import first_lines, one_line

GATE_REPORT_VERSION = 1
_MOST_GROUNDS = 6
Verdict = Literal["pass", "fail", "inconclusive"]
PASS: Final[Verdict] = "pass"
FAIL: Final[Verdict] = "fail"
INCONCLUSIVE: Final[Verdict] = "inconclusive"
NOTE: Final[Literal["note"]] = "note"  # shown, but it decides nothing
BETTER, WORSE, ALIKE = "significantly better", "significantly worse", "no significant difference"


@dataclass(frozen=True)
class Condition:
    name: str
    verdict: Literal[Verdict, "note"]
    figures: str
    rule: str = ""
    values: dict[str, Any] = field(default_factory=dict)  # the figures, for programs
    is_aim: bool = False  # it is what the gate asks for, whereas the others only rule a pass out


@dataclass(frozen=True)
class Comparison:
    """Holds the conditions by which one candidate is judged against its baseline."""

    title: str  # empty where the gate makes only one
    jobs: list[str]
    conditions: list[Condition]

    @property
    def verdict(self) -> Verdict:
        return all_of(condition.verdict for condition in self.conditions)

    @property
    def deciding(self) -> list[Condition]:
        """Picks the aims that were met, or else what stands in the way. A `result` gives way to its measures."""
        verdict = self.verdict
        found = [each for each in self.conditions if each.verdict == verdict]
        if verdict == PASS:
            found = [each for each in found if each.is_aim] or found[-1:]
        finding = {PASS: BETTER, FAIL: WORSE, INCONCLUSIVE: ALIKE}[verdict]
        measures = [each for each in self.conditions if each.values.get("finding") == finding]
        if measures and found and found[-1].name == "result" and finding in found[-1].figures:
            return found[:-1] + measures
        return found


@dataclass(frozen=True)
class GateReport:
    kind: GateKind
    baseline: str
    candidate: str
    comparisons: list[Comparison]

    @property
    def verdict(self) -> Verdict:
        return all_of(comparison.verdict for comparison in self.comparisons)

    @property
    def reason(self) -> str:
        """Words the first condition that stands in the way or, for a pass, the last one, which names the gain."""
        verdict = self.verdict
        deciding = [(each, its) for each in self.comparisons for its in each.conditions if its.verdict == verdict]
        comparison, condition = deciding[-1 if verdict == PASS else 0]
        more = f" (and {len(deciding) - 1} more)" if verdict != PASS and len(deciding) > 1 else ""
        title = comparison.title
        if verdict == PASS and len(self.comparisons) > 1:
            title = f"all {len(self.comparisons):,} comparisons pass; with {title}"
        parts = filter(None, [title, condition.name, condition.figures + more])
        return one_line(": ".join(parts))

    @property
    def grounds(self) -> list[str]:
        """Words the figures that decided the verdict, one condition a line."""
        verdict = self.verdict
        lines = [
            one_line(": ".join(filter(None, [each.title, its.name, its.figures])))
            for each in self.comparisons
            if each.verdict == verdict
            for its in each.deciding
        ]
        return first_lines(lines, _MOST_GROUNDS)

    def to_json(self) -> dict[str, Any]:
        comparisons = [
            {
                "title": each.title,
                "verdict": each.verdict,
                "jobs": each.jobs,
                "conditions": [*map(vars, each.conditions)],
            }
            for each in self.comparisons
        ]
        head: dict[str, Any] = {"version": GATE_REPORT_VERSION, "verdict": self.verdict, "reason": self.reason}
        head["decided_by"] = self.grounds
        return dict(json_safe(head | vars(self) | {"comparisons": comparisons}))


def all_of(verdicts: Iterable[Literal[Verdict, "note"]]) -> Verdict:
    """Passes only if all verdicts do, and there is at least one."""
    found = set(verdicts)
    return FAIL if FAIL in found else PASS if PASS in found and INCONCLUSIVE not in found else INCONCLUSIVE


def any_of(verdicts: Iterable[Literal[Verdict, "note"]]) -> Verdict:
    found = set(verdicts)
    return PASS if PASS in found else FAIL if FAIL in found and INCONCLUSIVE not in found else INCONCLUSIVE


def holds(truth: object) -> Verdict:
    return PASS if truth else FAIL


def below(interval: Interval, bound: float, or_equal: bool = False) -> Verdict:
    """Says whether the whole interval is below the bound, none of it, or a part."""
    if interval.high < bound or (or_equal and interval.high == bound):
        return PASS
    return FAIL if interval.low > bound or (not or_equal and interval.low == bound) else INCONCLUSIVE


def mirrored(interval: Interval) -> Interval:
    return Interval(-interval.estimate, -interval.high, -interval.low)
