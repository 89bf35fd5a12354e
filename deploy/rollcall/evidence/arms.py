"""Pairs each candidate's run with the baseline's run that has the same other settings, and sees that both are fit."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollcall.evidence.comparable import differences, settings_outside
from rollcall.evidence.run import Run, described
from rollcall.evidence.verdict import FAIL, INCONCLUSIVE, NOTE, Condition
from rollcall.spec.manifest import file_entry

REPEAT_SETTINGS = ("seed", "repeat")  # runs that differ in these alone repeat one experiment
_MOST_NAMED = 6


class Pair(NamedTuple):
    baseline: Run
    candidate: Run


@dataclass(frozen=True)
class Experiment:
    """Pairs that repeat one comparison."""

    title: str
    pairs: list[Pair]
    obstacles: list[Condition]  # why it cannot be judged
    notes: list[Condition]

    @property
    def jobs(self) -> list[str]:
        return [run.id for pair in self.pairs for run in pair]


def experiments(baselines: Sequence[Run], candidates: Sequence[Run], arm: Collection[str]) -> list[Experiment]:
    if not baselines or not candidates:
        return [_unpaired(f"no job of the {'candidate' if baselines else 'baseline'} has started")]
    others = {run: settings_outside(run, arm) for run in (*baselines, *candidates)}
    first = others[baselines[0]]
    varying = dict.fromkeys(name for its in others.values() for name in its | first if its.get(name) != first.get(name))
    if len(others) == 2:
        varying = {}  # they are meant as a pair, and what keeps them from being one is named below

    def place(run: Run, leave_out: Collection[str] = ()) -> str:
        return described({name: others[run].get(name) for name in varying if name not in leave_out})

    places: dict[str, tuple[list[Run], list[Run]]] = {}
    for side, runs in enumerate((baselines, candidates)):
        for run in runs:
            places.setdefault(place(run), ([], []))[side].append(run)
    groups: dict[str, list[Pair]] = {}
    unpaired = []
    for name, (ours, theirs) in places.items():
        if len(ours) == len(theirs) == 1:
            groups.setdefault(place(ours[0], REPEAT_SETTINGS), []).append(Pair(ours[0], theirs[0]))
        else:
            where = f"with {name}, " if name else ""
            unpaired.append(_unpaired(f"{where}the baseline has {len(ours)} jobs and the candidate {len(theirs)}"))
    return [_experiment(title, pairs, arm) for title, pairs in groups.items()] + unpaired


def _unpaired(figures: str) -> Experiment:
    rule = "each candidate's job has one baseline's job with the same other settings"
    return Experiment("", [], [Condition("paired jobs", INCONCLUSIVE, figures, rule)], [])


def _experiment(title: str, pairs: list[Pair], arm: Collection[str]) -> Experiment:
    obstacles = [obstacle for pair in pairs for obstacle in _obstacles(pair, arm)]
    notes = [] if obstacles else [note for pair in pairs for run in pair for note in _alterations(run)]
    return Experiment(title, pairs, obstacles, notes)


def _obstacles(pair: Pair, arm: Collection[str]) -> Iterator[Condition]:
    unfinished = False
    for role, run in pair._asdict().items():
        if run.result and not run.result.succeeded:
            cause = str(run.result.error or "no reason given").strip().partition("\n")[0]
            yield Condition(
                "complete runs", FAIL if role == "candidate" else INCONCLUSIVE, f"{role} {run.id} failed: {cause}"
            )
        elif not run.result or run.manifest is None:
            lacks = "manifest" if run.result else "result"
            yield Condition(
                "complete runs", INCONCLUSIVE, f"{role} {run.id} has no {lacks} after {run.steps_done} steps"
            )
        else:
            continue
        unfinished = True
    if not unfinished and (found := differences(*pair, arm)):
        more = f"; and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
        figures = f"the runs differ outside the arm, in {'; '.join(found[:_MOST_NAMED])}{more}"
        rule = "code, lock, packages, workload and topology agree outside the arm, which `compare --arm` can widen"
        yield Condition("refused", INCONCLUSIVE, figures, rule, {"differences": found})


def _alterations(run: Run) -> Iterator[Condition]:
    recorded: Any = (run.manifest or {}).get("files")
    for path in (run.folder.metrics, run.folder.fixed_samples, run.folder.requests):
        if isinstance(recorded, dict) and path.name in recorded and recorded[path.name] != file_entry(path):
            yield Condition("altered", NOTE, f"{path.name} of {run.id} has changed since the job ended")
