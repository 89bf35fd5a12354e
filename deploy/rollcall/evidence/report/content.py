"""All that a report says, before it takes a form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollcall.checks.secrets import hide_secrets
from rollcall.evidence.gates import judge_runs
from rollcall.evidence.learning import before_and_after
from rollcall.evidence.objects import read_rows
from rollcall.evidence.outcomes import outcomes_file
from rollcall.evidence.report.jobs import Job, by_scenario, load
from rollcall.evidence.run import Run
from rollcall.evidence.verdict import Condition, GateReport
from rollcall.spec import UserError
from rollcall.sweep.axes import flatten
from rollcall.wording import plural

Gates = Mapping[tuple[str, str], Mapping[str, Any]]  # by entry key and scenario name
MOST_ARMS = 10  # as many as have a colour that can be told from the others
_LONGEST_TEXT = 2000


class Judgement(NamedTuple):
    scenario: str
    report: GateReport
    is_gate: bool  # or only a comparison of the evaluations of a gate's arms


class Learning(NamedTuple):
    """Of a job's held-out prompts."""

    job: str
    arm: str
    prompts: int
    steps: int
    change: Condition

    @property
    def text(self) -> str:
        scope = f"{plural(self.prompts, 'held-out prompt')}, before and after {plural(self.steps, 'step')}"
        return f"{scope}: {self.change.name} {self.change.figures}"


class Completion(NamedTuple):
    job: str
    arm: str
    step: Any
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
    learning: list[Learning]  # of the first job of each arm that is drawn

    @property
    def tally(self) -> str:
        counts = Counter(job.state for job in self.jobs)
        return ", ".join(f"{count:,} {state}" for state, count in counts.most_common())

    @property
    def troubled(self) -> list[Job]:
        return [job for job in self.jobs if job.state != "succeeded"]


def gather(title: str, jobs: Sequence[Job], gates: Gates) -> Content:
    """`gates` are those of the config as it is now. Changing a gate changes no job, so they win where they fit."""
    load(jobs)
    arms = _arms(jobs)
    shown = [members[0] for members in list(arms.values())[:MOST_ARMS]]
    completions = [each for job in shown for each in _completions(job)]
    learning = [each for job in shown for each in _learning(job)]
    return Content(title, jobs, list(_judgements(jobs, gates)), arms, completions, learning)


def _judgements(jobs: Sequence[Job], gates: Gates) -> Iterator[Judgement]:
    for (key, _, name), runs in by_scenario(job.run for job in jobs if job.run).items():
        gate = gates.get((key, name))
        if not gate or not all(any(run.has(flatten(gate[arm])) for run in runs) for arm in ("baseline", "candidate")):
            gate = next(filter(None, (run.gate for run in runs)), None)
        if not gate:
            continue
        # A job that has not started may be this scenario's, and a gate must not pass without it.
        absent = [job.id for job in jobs if not job.run and (not job.key or _is_of(job, key, name))]
        yield Judgement(f"{key} {name}".strip(), judge_runs(gate, runs, absent), is_gate=True)
        if gate["kind"] != "paired" and not absent and all(map(_is_evaluated, runs)):
            arms = {"kind": "paired", "baseline": gate["baseline"], "candidate": gate["candidate"]}
            yield Judgement(f"{key} {name}".strip(), judge_runs(arms, runs), is_gate=False)


def _is_of(job: Job, key: str, name: str) -> bool:
    return job.key == key and (not name or not job.label or job.label.split()[0] == name)


def _is_evaluated(run: Run) -> bool:
    return bool(run.result and run.result.succeeded and outcomes_file(run))


def _arms(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    arms: dict[str, list[Job]] = {}
    for job in jobs:
        if job.run and (job.run.steps_done or job.latencies.size):
            arms.setdefault(job.arm, []).append(job)
    if len(arms) <= MOST_ARMS:
        return arms

    def final_reward(members: list[Job]) -> float:
        rewards = [reward for job in members if (reward := job.figures["reward_last"]) is not None and reward == reward]
        return sum(rewards) / len(rewards) if rewards else -float("inf")

    return dict(sorted(arms.items(), key=lambda item: -final_reward(item[1])))


def _learning(job: Job) -> Iterator[Learning]:
    try:
        if job.run and (found := before_and_after(job.run)):
            yield Learning(job.id, job.arm, *found)
    except (UserError, OSError) as error:
        job.note = job.note or f"Its evaluations cannot be read: {error}"


def _completions(job: Job) -> Iterator[Completion]:
    """The best and the worst of the job's last step."""
    try:
        last = max((job.folder / "samples").glob("step-*.jsonl"), default=None)
        rows = sorted((row for _, row in read_rows(last)), key=lambda row: -row["reward"]) if last else []
        for row in rows[:1] + rows[1:][-1:]:
            texts = map(_shortened, (row["messages"][-1]["content"], row["completion"], row["answer"]))
            yield Completion(job.id, job.arm, row["step"], float(row["reward"]), *texts)
    except (UserError, OSError, LookupError, TypeError, ArithmeticError, ValueError) as error:
        job.note = job.note or f"Its samples cannot be read: {error}"


def _shortened(value: Any) -> str:
    text, half = hide_secrets(str(value)), _LONGEST_TEXT // 2
    return (
        text
        if len(text) <= _LONGEST_TEXT
        else f"{text[:half]}\n[… {len(text) - 2 * half:,} characters …]\n{text[-half:]}"
    )
