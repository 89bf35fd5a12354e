"""Defines the symptoms of a sick run. The job, its alerts, `status` and the report all judge by this file.

Each symptom turns a step into evidence: up to 1 for a bad step, and below 0 for a good one. The symptom is there once
the running sum reaches its threshold, and it began where that sum last left 0. This is Page's CUSUM test.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

from rollcall.spec import JobSpec
from rollcall.spec.lineage import Link, lineage_of, of_own_curve
from rollcall.spec.settings import RlSettings

SYMPTOMS_FILE, SYMPTOMS_VERSION = "symptoms.json", 1
STOP_SIGN = "`stop-on` stopped the job"  # begins the error, by which the host tells this kind of failure
_CALM_STEPS = 5  # so many good steps in a row end an episode
Row = Mapping[str, Any]  # a line of metrics.jsonl


@dataclass(frozen=True)
class Episode:
    """Says when a run had a symptom. Its steps count from 1."""

    symptom: str
    first_step: int
    last_step: int
    is_over: bool
    figures: str  # as of its last step

    @property
    def text(self) -> str:
        if self.is_over:
            return f"{self.symptom} in steps {self.first_step}-{self.last_step}"
        return f"{self.symptom} from step {self.first_step}"


class Symptom:
    name: ClassVar[str]
    advice: ClassVar[str]
    threshold: float  # of the sum, and so the fewest steps that it takes
    calm_steps = _CALM_STEPS

    def __init__(self, settings: RlSettings) -> None:
        self._settings = settings

    def evidence(self, row: Row) -> float | None:
        """Weighs the next step. None means that the step tells nothing."""
        raise NotImplementedError

    def figures(self, row: Row) -> str:
        """Words the bad step that was weighed last."""
        raise NotImplementedError


class RewardCollapsed(Symptom):
    name = "reward-collapsed"
    advice = "Lower `lr` or raise `kl-coef`. If a checkpoint from before is kept, `from: JOB@STEP` branches there."
    threshold = 5
    _WINDOW, _FEWEST, _ALLOWANCE = 20, 3, 0.3
    _DEVIATION = math.sqrt(math.pi) / 2  # of normal noise, for each unit of its mean move

    def __init__(self, settings: RlSettings) -> None:
        super().__init__(settings)
        self._recent: deque[float] = deque(maxlen=self._WINDOW)
        self._moves = self._count = self._minima = self._floor = 0.0
        self._best, self._sure, self._line, self._noise = 0.0, -math.inf, -math.inf, 0.0

    def evidence(self, row: Row) -> float | None:
        if (reward := _number(row, "rollout/reward_mean")) is None:
            return None
        noise = max(self._noise, self._usual_noise)
        weight = (self._line - reward) / noise - self._ALLOWANCE if self._noise else None
        lowest = _number(row, "rollout/reward_min")
        self._minima += reward if lowest is None else lowest
        self._learn(reward)
        return weight

    @property
    def _usual_noise(self) -> float:
        return self._DEVIATION * self._moves / max(self._count, 1)

    def _learn(self, reward: float) -> None:
        """Finds the best level that noise cannot explain. The line is halfway from there to the reward's floor."""
        if self._recent:
            self._moves, self._count = self._moves + abs(reward - self._recent[-1]), self._count + 1
        self._recent.append(reward)
        if (size := len(self._recent)) < self._FEWEST:
            return
        mean = sum(self._recent) / size
        self._floor = min(self._floor, self._minima / (self._count + 1))  # the mean, since a rare penalty is no floor
        if mean <= self._sure:
            return
        # Differences of neighbours measure the noise without the trend. A few steps may agree by chance.
        lately = sum(abs(later - earlier) for earlier, later in pairwise(self._recent)) / (size - 1)
        least = abs(mean) * max(0.02, 1.5 / math.sqrt(size * _samples(self._settings)))
        noise = max(self._DEVIATION * lately, self._usual_noise, least)
        if (sure := mean - 2.5 * noise / math.sqrt(size)) > self._sure:
            self._best, self._sure, self._noise = mean, sure, noise
            self._line = sure - max(sure - self._floor, abs(sure), noise) / 2

    def figures(self, row: Row) -> str:
        return f"the reward fell from {self._best:.3g} to {row['rollout/reward_mean']:.3g}"


class NoUpdates(Symptom):
    name = "no-updates"
    advice = (
        "The rewards of each prompt tie. Check the reward, or set `resample-tied`, or change the prompts' difficulty."
    )
    threshold: float = 10
    calm_steps = 1
    _BY_CHANCE, _MOST_STEPS = 1e-6, 50

    def __init__(self, settings: RlSettings) -> None:
        super().__init__(settings)
        self._earlier: deque[bool] = deque(maxlen=50)
        self._streak = 0
        # These terms have a gradient of their own, which must not hide that the reward gives none.
        self._goes_by_ties = bool(settings.kl_coef or settings.entropy_coef)

    def evidence(self, row: Row) -> float | None:
        if (norm := _number(row, "train/grad_norm")) is None:
            return None
        tied = self._goes_by_ties and "train/teacher_kl" not in row and _number(row, "rollout/tied_groups")
        if norm and not (tied and tied >= self._settings.prompts_per_step):
            self._earlier.extend([True] * self._streak + [False])
            self._streak = 0
            return -math.inf
        if not self._streak:  # a small batch often ties by chance, and then it takes a longer streak
            chance = (sum(self._earlier) + 0.5) / (len(self._earlier) + 2)
            self.threshold = min(max(NoUpdates.threshold, math.log(self._BY_CHANCE, chance)), self._MOST_STEPS)
        self._streak += 1
        return 1

    def figures(self, row: Row) -> str:
        return f"the reward gave no gradient in {self._streak:,} steps in a row"


class RepliesCut(Symptom):
    name = "replies-cut"
    advice = "Raise `max-response-len`, or see in the samples whether replies loop or never end their turn."
    threshold = 6
    _SHARE = 0.9

    def evidence(self, row: Row) -> float | None:
        share = _number(row, "rollout/truncated_share")
        return None if share is None else (share - self._SHARE) / (1 - self._SHARE)

    def figures(self, row: Row) -> str:
        return f"{row['rollout/truncated_share']:.0%} of a step's replies were cut at the length limit"


class RewardsFailing(Symptom):
    name = "rewards-failing"
    advice = "The job's log has the first traceback, and each failed sample has its cause."
    threshold = 3
    _SHARE, _FULL_SHARE = 0.05, 0.4  # a gate accepts the first

    def evidence(self, row: Row) -> float | None:
        return (self._share(row) - self._SHARE) / (self._FULL_SHARE - self._SHARE)

    def figures(self, row: Row) -> str:
        return f"the reward or the environment failed for {self._share(row):.0%} of a step's samples"

    def _share(self, row: Row) -> float:
        if (share := _number(row, "rollout/failed_share")) is not None:
            return share
        failed = sum(_number(row, f"rollout/{part}_failures") or 0 for part in ("reward", "environment"))
        return min(1, failed / _samples(self._settings))


class LogprobGapGrowing(Symptom):
    name = "logprob-gap-growing"
    advice = "The engine and the trainer are drifting apart. Lower `lr`, or correct for it with `importance-cap`."
    threshold = 5
    _HARMLESS, _WINDOW = 0.05, 5

    def __init__(self, settings: RlSettings) -> None:
        super().__init__(settings)
        self._recent: deque[float] = deque(maxlen=self._WINDOW)
        self._low, self._staleness = math.inf, 0.0

    def evidence(self, row: Row) -> float | None:
        if (gap := _number(row, "train/rollout_logprob_abs_diff")) is None:
            return None
        if (staleness := _number(row, "rollout/staleness") or 0) > self._staleness:  # older samples have a wider gap
            self._low, self._staleness = math.inf, staleness
            self._recent.clear()
        self._recent.append(gap)
        if len(self._recent) == self._WINDOW:
            self._low = min(self._low, sum(self._recent) / self._WINDOW)
        return 1 if gap > max(self._HARMLESS, 2 * self._low) else -3

    def figures(self, row: Row) -> str:
        return f"the log-prob gap grew from {self._low:.2g} to {row['train/rollout_logprob_abs_diff']:.2g}"


SYMPTOMS: dict[str, type[Symptom]] = {
    each.name: each for each in (RewardCollapsed, NoUpdates, RepliesCut, RewardsFailing, LogprobGapGrowing)
}


class _Test:
    """Sums one symptom's evidence. It keeps the first episode and the latest."""

    def __init__(self, symptom: Symptom) -> None:
        self.symptom = symptom
        self.episodes: list[Episode] = []
        self._sum, self._since, self._calm = 0.0, 0, 0

    def add(self, step: int, row: Row) -> None:
        if (weight := self.symptom.evidence(row)) is None:
            return
        if self.episodes and not (latest := self.episodes[-1]).is_over:
            self._calm = 0 if weight > 0 else self._calm + 1
            if weight > 0:
                self.episodes[-1] = replace(latest, last_step=step, figures=self.symptom.figures(row))
            elif self._calm >= self.symptom.calm_steps:
                self.episodes[-1] = replace(latest, is_over=True)
            return
        self._since = self._since if self._sum else step
        self._sum = max(0, self._sum + min(weight, 1))
        if self._sum >= self.symptom.threshold - 1e-9:
            self.episodes[1:] = []
            self.episodes.append(Episode(self.symptom.name, self._since, step, False, self.symptom.figures(row)))
            self._sum, self._calm = 0.0, 0


class Watch:
    """Finds a job's episodes in its steps, which it is given one by one and in order."""

    def __init__(self, spec: JobSpec, rows: Iterable[Row] = ()) -> None:
        self._tests = [_Test(symptom(spec.rl)) for symptom in SYMPTOMS.values()]
        # A parent's steps from before an edit are not this job's sickness. They may still show what is normal.
        edits = [link for link in of_own_curve(lineage_of(spec)) if link.how != "extended"]
        self._foreign = max((link.step or 0 for link in edits), default=0)
        self._unlike = max((link.step or 0 for link in edits if not _keeps_the_task(link)), default=0)
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        step = row["step"] + 1
        for test in self._tests if step > self._unlike else ():
            if step > self._foreign:
                test.add(step, row)
            else:
                test.symptom.evidence(row)

    @property
    def episodes(self) -> list[Episode]:
        return sorted((each for test in self._tests for each in test.episodes), key=lambda each: each.first_step)


def _keeps_the_task(link: Link) -> bool:
    has_other_files = any(change.endswith(" changed") for change in link.changes)
    return link.keeps_evaluations and not has_other_files and not {"reward", "rewards"} & {*link.settings}


def _samples(settings: RlSettings) -> int:
    return settings.prompts_per_step * settings.samples_per_prompt


def _number(row: Row, name: str) -> float | None:
    value = row.get(name)
    return value if isinstance(value, int | float) and -1e150 < value < 1e150 else None
