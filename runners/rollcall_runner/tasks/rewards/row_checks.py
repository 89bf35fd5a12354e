"""Checks that a row has what its rewards will ask of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from rollcall.fit.user_rewards import OFFERED, Signature, signatures_of
from rollcall.spec import UserError
from rollcall.spec.typos import did_you_mean
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.built_in import exact_answers, math_answers
from rollcall_runner.tasks.rewards.calls import ground_truth, trl_columns
from rollcall_runner.tasks.rewards.code_tests import tests_of
from rollcall_runner.tasks.rewards.gym import gym_entry

# Each raises UserError for a row that no reply could match.
_READING_ANSWERS: dict[str, Callable[[Problem], object]] = {
    "math": math_answers,
    "exact": exact_answers,
    "python-tests": tests_of,
}


def row_check(names: Iterable[str], project: Path, arguments: Collection[str] = ()) -> Callable[[Problem], None]:
    """Returns a function that raises for a row which one of these rewards could not score."""
    signatures = signatures_of(names, project)

    def check(problem: Problem) -> None:
        for name, signature in signatures.items():
            check_row(problem, name, signature, arguments)

    return check


def check_row(problem: Problem, name: str, signature: Signature | None, arguments: Collection[str]) -> None:
    if read := _READING_ANSWERS.get(name):
        if problem.answer is None:
            raise _lacking(problem, name, "answer", "Add it, or set `data.answer-key`.")
        read(problem)
    elif name == "reasoning-gym":
        gym_entry(problem)
    elif signature:
        _check_for_function(problem, name, signature, arguments)


def _check_for_function(problem: Problem, name: str, signature: Signature, arguments: Collection[str]) -> None:
    def needs(*parameters: str) -> bool:
        return signature.form.startswith("verl") and any(map(signature.needs, parameters))

    if problem.answer is None and signature.needs_answer:
        fix = f"Add it, set `data.answer-key`, or take `{signature.positional[1]}` out of the function's first two."
        raise _lacking(problem, name, "answer", fix)
    if needs("ground_truth", "ground_truths") and ground_truth(problem) is None:
        raise _lacking(problem, name, "reward_model.ground_truth", "Add it, or set `data.answer-key`.")
    if needs("data_source", "data_sources") and "data_source" not in problem.row:
        raise _lacking(problem, name, "data_source", "Add that column.")
    if signature.form == "trl":
        given = {*OFFERED["trl"], *arguments, *trl_columns(problem)}
        if missing := [column for column in signature.required if column not in given]:
            raise _lacking(problem, name, missing[0], "Add that column, or set it in `reward-args`.")


def _lacking(problem: Problem, reward: str, column: str, fix: str) -> UserError:
    present = [str(name) for name, value in problem.row.items() if value not in (None, "", [])]
    return UserError(
        f"{problem.place}: the reward `{reward}` needs `{column}`, and the row has only "
        f"{', '.join(map(repr, present)) or 'its prompt'}.{did_you_mean(column, present)} {fix}"
    )
