"""Pairs each candidate's run with the baseline's run that has the same other settings, and sees that both are fit."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollcall.checks.gate_needs import CODE, FOLLOWS, REPEAT_SETTINGS, one_reward_fix
from rollcall.config.entry import ENTRY_AXES
from rollcall.evidence.comparable import allowed_differences, differences, different_rewards, settings_outside
from rollcall.evidence.run import Run, described
from rollcall.evidence.verdict import FAIL, INCONCLUSIVE, NOTE, Condition
from rollcall.spec import UserError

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

    @property
    def jobs(self) -> list[str]:
        return [run.id for pair in self.pairs for run in pair]


def experiments(
    baselines: Sequence[Run], candidates: Sequence[Run], arm: Collection[str], scores: Sequence[str]
) -> list[Experiment]:
    """Pairs the two arms' runs into experiments. `scores` are the metrics that one reward must have given in both."""
    if not baselines or not candidates:
        return [_unpaired(f"no job of the {'candidate' if baselines else 'baseline'} has started")]
    others = {run: settings_outside(run, arm) for run in (*baselines, *candidates)}
    first = others[baselines[0]]
    varying = dict.fromkeys(name for its in others.values() for name in its | first if its.get(name) != first.get(name))
    if len(others) == 2:
        varying = {}  # they are meant as a pair, and what keeps them from being one is named below

    # A model or an image counts by its content, and is shown by its name.
    spelt = {
        (f"{name} content", str(its.get(f"{name} content"))): (name, run.settings[name])
        for run, its in others.items()
        for name in ENTRY_AXES
    }

    def place(run: Run, leave_out: Collection[str] = ()) -> str:
        own = ((name, others[run].get(name)) for name in varying if name not in leave_out)
        return described(dict(spelt.get((name, str(value)), (name, value)) for name, value in own))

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
    return [_experiment(title, pairs, arm, scores) for title, pairs in groups.items()] + unpaired


def _unpaired(figures: str) -> Experiment:
    rule = "each candidate's job has one baseline's job with the same other settings"
    return Experiment("", [], [Condition("paired jobs", INCONCLUSIVE, figures, rule)])


def unreadable(cause: object) -> Condition:
    return Condition("readable runs", INCONCLUSIVE, str(cause))


def _experiment(title: str, pairs: list[Pair], arm: Collection[str], scores: Sequence[str]) -> Experiment:
    try:
        return Experiment(title, pairs, [obstacle for pair in pairs for obstacle in _obstacles(pair, arm, scores)])
    except (UserError, OSError) as error:
        return Experiment(title, pairs, [unreadable(error)])


def named_differences(pairs: Sequence[Pair], arm: Collection[str]) -> Iterator[Condition]:
    if found := list(dict.fromkeys(text for pair in pairs for text in allowed_differences(*pair, arm))):
        rule = "any of these may be the cause of what is found"
        yield Condition("the arms differ in", NOTE, _listed(found), rule, {"differences": found})


def _listed(found: Sequence[str]) -> str:
    return "; ".join(found[:_MOST_NAMED]) + f"; and {len(found) - _MOST_NAMED} more" * (len(found) > _MOST_NAMED)


def _obstacles(pair: Pair, arm: Collection[str], scores: Sequence[str]) -> Iterator[Condition]:
    unfinished = False
    for role, run in pair._asdict().items():
        steps = run.steps_done  # which also finds metrics that are damaged
        if run.result and not run.result.succeeded:
            cause = str(run.result.error or "no reason given").strip().partition("\n")[0]
            yield Condition(
                "complete runs", FAIL if role == "candidate" else INCONCLUSIVE, f"{role} {run.id} failed: {cause}"
            )
        elif not run.result or run.manifest is None:
            lacks = "manifest" if run.result else "result"
            yield Condition("complete runs", INCONCLUSIVE, f"{role} {run.id} has no {lacks} after {steps} steps")
        else:
            continue
        unfinished = True
    if not unfinished and (found := differences(*pair, arm)):
        figures = f"the runs differ outside the arm, in {_listed(found)}"
        rule = "code, lock, packages, workload and topology agree outside the arm, which `compare --arm` can widen"
        if any(text.startswith(FOLLOWS[CODE]) for text in found):
            rule += ". `compare --across-code` allows other code and packages"
        if any(link.how == "continued" for run in pair for link in run.lineage):
            rule += ". `submit --from-start` runs a continued job anew"
        yield Condition("refused", INCONCLUSIVE, figures, rule, {"differences": found})
    for kind in scores:
        if rewards := different_rewards(*pair, kind, arm):
            figures = f"the arms' {kind} scores are of different rewards, {rewards}. {one_reward_fix(kind)}"
            yield Condition("refused", INCONCLUSIVE, figures, "only scores of one reward are compared")
