"""Tries a task's rewards on replies that no model wrote: the right answer, an empty reply and a wrong answer."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from rollcall.spec.trial import Verdicts
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.data.messages import prefill_of
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.rewards.attempt import Attempt, Score
from rollcall_runner.tasks.rewards.calls import ground_truth
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.scoring import Scorer

# A reward may want its answer marked, so each common form is tried.
_FORMS = (
    *("@", "\\boxed{@}", "<answer>@</answer>", "#### @", "Answer: @", "```python\n@\n```"),
    "<think>\nLet me see.\n</think>\n<answer>\n@\n</answer>",
)
_CODE_COLUMNS = ("solution", "code")
_NO_ANSWER = "unknown"


@dataclasses.dataclass(frozen=True)
class RewardTrial:
    scorer: Scorer
    chat: Chat
    rewards: Sequence[str]

    def verdicts(self, prompts: list[Prompt], others: list[Problem], own: Sequence[str]) -> list[list[Verdicts]]:
        """Scores each prompt's replies. Wrong answers are those of `others`, and `own` are the user's replies."""
        form = _FORMS[0]
        if self._right(prompts[0].problem) is not None:
            form = max(_FORMS, key=lambda form: self._lead(prompts[0], self._replies(prompts[0].problem, others, form)))
        found: list[list[Verdicts]] = []
        for prompt in prompts:
            replies = self._replies(prompt.problem, others, form) + [("yours", text) for text in own if not found]
            found.append(self._judged(prompt, replies))
        return found

    def _right(self, problem: Problem) -> str | None:
        if "python-tests" in self.rewards:  # the answer is the tests
            return next((problem.row[name] for name in _CODE_COLUMNS if isinstance(problem.row.get(name), str)), None)
        truth = ground_truth(problem)
        return problem.spellings[0] if problem.spellings else str(truth) if isinstance(truth, str | int) else None

    def _replies(self, problem: Problem, others: list[Problem], form: str) -> list[tuple[str, str]]:
        right = self._right(problem)
        wrongs = (text for each in others if (text := self._right(each)) not in (None, right, *problem.spellings))
        wrong = form.replace("@", next(wrongs, None) or _NO_ANSWER)
        return [*([] if right is None else [("right", form.replace("@", right))]), ("empty", ""), ("wrong", wrong)]

    def _lead(self, prompt: Prompt, replies: list[tuple[str, str]]) -> tuple[float, float]:
        scores = self.scorer.score_now([self._attempt(prompt, text) for kind, text in replies if kind != "empty"])
        right, wrong = scores
        if isinstance(right, Score) and isinstance(wrong, Score):
            return round(right.value - wrong.value, 2), round(right.value, 2)
        return -float("inf"), 0

    def _judged(self, prompt: Prompt, replies: list[tuple[str, str]]) -> list[Verdicts]:
        scores = self.scorer.score_now([self._attempt(prompt, text) for _, text in replies])
        return [
            Verdicts(kind=kind, reply=text, score=score.value, parts=score.parts, failure="")
            if isinstance(score, Score)
            else Verdicts(kind=kind, reply=text, score=None, parts={}, failure=str(score))
            for (kind, text), score in zip(replies, scores, strict=True)
        ]

    def _attempt(self, prompt: Prompt, text: str) -> Attempt:
        thinks = self.chat.opens_thinking(prompt.ids, prefill_of(prompt.problem.messages))
        if thinks and text:
            text = text.removeprefix("<think>") if "</think>" in text else f"</think>\n{text}"
        return Attempt(prompt.problem, Reply(text, False, thinks), prompt.text, self.chat.encode([text])[0])
