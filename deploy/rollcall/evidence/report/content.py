"""Gathers all that a report says, whichever format it is written in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollcall.checks.gate_needs import without
from rollcall.evidence.evaluations import evaluation_files
from rollcall.evidence.gates.judge import judge_runs
from rollcall.evidence.gates.learning import Learning
from rollcall.evidence.hiding import Hider
from rollcall.evidence.objects import read_rows
from rollcall.evidence.report.halving_table import HalvingTable
from rollcall.evidence.report.held_out_lines import held_out_lines
from rollcall.evidence.report.jobs import Job, Surroundings, by_scenario, load
from rollcall.evidence.run import Run
from rollcall.evidence.usage_sums import usage_lines
from rollcall.evidence.verdict import GateReport
from rollcall.fit.symptoms import SYMPTOMS, Episode
from rollcall.spec import UserError
from rollcall.spec.settings import GateSettings
from rollcall.sweep.axes import flatten
from rollcall.wording import without_middle

Gates = Mapping[tuple[str, str], Mapping[str, Any]]  # by entry key and scenario name
MOST_ARMS = 10  # as many as have a colour that can be told from the others
_LONGEST_TEXT = 2000
_MOST_CASES = 10  # of one symptom; the table of jobs has all
_OF_TRAINING = (
    "The times and peaks in the table and the charts below are from training, where each arm generated its own "
    "samples. They decide nothing, and may point the other way."
)


class Judgement(NamedTuple):
    scenario: str
    report: GateReport
    is_gate: bool  # or only a comparison of the evaluations of a gate's arms

    @property
    def caveat(self) -> str:
        return _OF_TRAINING if self.report.kind == "kernel" else ""


class Sickness(NamedTuple):
    advice: str
    cases: list[tuple[Job, Episode]]  # the first few
    more: int


class Completion(NamedTuple):
    job: str
    arm: str
    step: int
    reward: float
    prompt: str
    text: str
    answer: str


@dataclass(frozen=True)
class Content:
    title: str
    jobs: Sequence[Job]
    judgements: list[Judgement]
    arms: dict[str, list[Job]]  # those with steps or requests; the first MOST_ARMS are drawn one by one
    completions: list[Completion]
    learning: list[Learning]  # of each arm that is drawn
    hide: Hider
    halvings: Sequence[HalvingTable] = ()

    @property
    def tally(self) -> str:
        counts = Counter(job.state for job in self.jobs)
        return ", ".join(f"{count:,} {state}" for state, count in counts.most_common())

    @property
    def usage(self) -> list[str]:
        return usage_lines([job.use for job in self.jobs if job.use])

    @property
    def troubled_first(self) -> list[Job]:
        return sorted(self.jobs, key=lambda job: (job.state in ("succeeded", "outranked"), not job.symptoms))

    @property
    def sicknesses(self) -> list[Sickness]:
        cases = {
            symptom.advice: [(job, each) for job in self.jobs for each in job.symptoms if each.symptom == name]
            for name, symptom in SYMPTOMS.items()
        }
        return [Sickness(advice, its[:_MOST_CASES], len(its[_MOST_CASES:])) for advice, its in cases.items() if its]


def gather(
    title: str, jobs: Sequence[Job], gates: Gates, project: Surroundings, halvings: Sequence[HalvingTable] = ()
) -> Content:
    """Gathers all that a report says.

    `gates` are those of today's config. Changing a gate changes no job, so they win over a job's own where they fit.
    """
    hide = load(jobs, project)
    arms = _arms(jobs)
    completions = [each for members in list(arms.values())[:MOST_ARMS] for each in _completions(members[0], hide)]
    members: dict[str, list[Job]] = {arm: [] for arm in arms}
    for job in jobs:  # also those that are damaged or have no step yet, which a line names as left out
        members.get(job.arm, []).append(job)
    learning = list(held_out_lines(members, MOST_ARMS))
    halvings = [HalvingTable._make(hide(list(each))) for each in halvings]
    return Content(title, jobs, list(_judgements(jobs, gates)), arms, completions, learning, hide, halvings)


def _judgements(jobs: Sequence[Job], gates: Gates) -> Iterator[Judgement]:
    owners = {job.run: job for job in jobs if job.run}
    for (key, _, name), its in by_scenario(owners).items():
        runs = _without_replaced(its)
        gate = gates.get((key, name))
        if not gate or not all(any(run.has(flatten(gate[arm])) for run in runs) for arm in ("baseline", "candidate")):
            gate = next(filter(None, (run.gate for run in runs)), None)
        if not gate:
            continue
        rule = GateSettings(gate)
        # A job that has not started may be this scenario's, and a gate must not pass without it.
        absent = [job.id for job in jobs if not job.run and (not job.key or _is_of(job, key, name))]
        yield Judgement(f"{key} {name}".strip(), judge_runs(rule, runs, absent), is_gate=True)
        if rule.kind != "paired" and not absent and all(_is_evaluated(owners[run]) for run in runs):
            arms = GateSettings({"kind": "paired", "baseline": rule.baseline, "candidate": rule.candidate})
            yield Judgement(f"{key} {name}".strip(), judge_runs(arms, runs), is_gate=False)


def _without_replaced(runs: list[Run]) -> list[Run]:
    """Drops each outdated run that a current one has replaced. Any other stays, and makes its gate inconclusive."""

    def asked_for(run: Run) -> str:
        settings = without(run.settings, ["chat-template"])  # its path is a snapshot's
        return repr([sorted(settings.items()), run.spec.provenance.get("paths")])

    current = {asked_for(run) for run in runs if not run.outdated}
    return [run for run in runs if not run.outdated or asked_for(run) not in current]


def _is_of(job: Job, key: str, name: str) -> bool:
    return job.key == key and (not name or not job.label or job.label.split()[0] == name)


def _is_evaluated(job: Job) -> bool:
    """Says whether a job has evaluations to compare.

    A damaged job's count, so that its comparison reports the damage.
    """
    if job.is_damaged or not job.run:
        return job.is_damaged and any(job.folder.glob("samples/eval-*.jsonl"))
    return bool(job.run.result and job.run.result.succeeded and evaluation_files(job.run))


def _arms(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    arms: dict[str, list[Job]] = {}
    for job in jobs:
        if job.run and not job.is_damaged and (job.run.steps_done or job.latencies.size):
            arms.setdefault(job.arm, []).append(job)
    if len(arms) <= MOST_ARMS:
        return arms

    def final_reward(members: list[Job]) -> float:
        scores = (job.figures["reward_last"] if (x := job.figures.get("loss_last")) is None else -x for job in members)
        rewards = [reward for reward in scores if reward is not None and reward == reward]
        return sum(rewards) / len(rewards) if rewards else -float("inf")

    return dict(sorted(arms.items(), key=lambda item: -final_reward(item[1])))


def _completions(job: Job, hide: Hider) -> Iterator[Completion]:
    """Picks the best and the worst of the job's last step. A sample that failed is neither."""
    try:
        last = max((job.folder / "samples").glob("step-*.jsonl"), default=None)
        scored = [row for _, row in read_rows(last) if not row.get("failure")] if last else []
        if last and job.run:
            job.run.check_intact(last)
        rows = sorted(scored, key=lambda row: -row["reward"])
        for row in rows[:1] + rows[1:][-1:]:
            texts = (
                without_middle(hide(str(each)), _LONGEST_TEXT, "\n[… {} characters …]\n")
                for each in (row["messages"][-1]["content"], row["completion"], row["answer"])
            )
            yield Completion(job.id, job.arm, row["step"] + 1, float(row["reward"]), *texts)
    except (UserError, OSError, LookupError, TypeError, ArithmeticError, ValueError) as error:
        job.note = job.note or hide(f"Its samples cannot be read: {error}")
