"""Builds the arguments of a user's reward, in Rollcall's own form or as TRL or verl would pass them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from rollcall.fit.user_rewards import OFFERED, Signature
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.attempt import Attempt
from rollcall_runner.tasks.rewards.messages import Call

_TRL_HOOKS = ("log_metric", "log_extra")
_NO_TRL_COLUMNS = ("prompt", "completion", *OFFERED["trl"])


def takes_batches(signature: Signature) -> bool:
    return signature.form in ("trl", "verl-batch")


def call_of(signature: Signature, attempts: Sequence[Attempt], arguments: Mapping[str, Any], steps: int) -> Call:
    """Builds the call that a reward's signature asks for.

    There is one attempt, unless the reward takes batches. `steps` are those of the whole job.
    """

    def taken(offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if signature.takes(name)} | dict(arguments)

    first = attempts[0]
    if signature.form == "trl":
        state = SimpleNamespace(global_step=first.step, max_steps=steps)
        columns = _as_columns([_trl_values(attempt, signature) for attempt in attempts])
        hooks = tuple(filter(signature.takes, _TRL_HOOKS))
        return Call((), taken(columns | {"trainer_state": state}), len(attempts), may_abstain=True, hooks=hooks)
    if signature.form == "verl-batch":
        columns = _as_columns([_verl_values(attempt) for attempt in attempts])
        return Call((), taken({f"{name}s": values for name, values in columns.items()}), len(attempts))
    if signature.form == "verl":
        return Call((), taken(_verl_values(first)))
    named = {name: value for name, value in _own_values(first).items() if name in signature.by_name}
    count = 2 if signature.has_args else len(signature.positional[:2])
    return Call((first.reply.text, first.problem.answer)[:count], named | dict(arguments))


def trl_columns(problem: Problem) -> dict[str, Any]:
    answer = {} if problem.answer is None else {"answer": problem.answer}
    return {name: value for name, value in (answer | problem.row).items() if name not in _NO_TRL_COLUMNS}


def ground_truth(problem: Problem) -> Any:
    """Returns a problem's answer or, without one, the `ground_truth` that verl's data keeps in `reward_model`."""
    stored = problem.row.get("reward_model")
    return stored.get("ground_truth") if problem.answer is None and isinstance(stored, dict) else problem.answer


def _own_values(attempt: Attempt) -> dict[str, Any]:
    return {
        "prompt": attempt.prompt,
        "messages": attempt.problem.messages,
        "row": attempt.problem.row,
        "thinking": attempt.reply.thinking,
        "completion_ids": list(attempt.ids),
        "truncated": attempt.reply.truncated,
        "turns": _turns(attempt),
        "step": attempt.step + 1,
    }


def _trl_values(attempt: Attempt, signature: Signature) -> dict[str, Any]:
    """Returns one attempt's arguments for a reward in TRL's form."""
    problem = attempt.problem
    # TRL passes text for a prompt that is text. Its users mostly wrap theirs in messages, which ours need not.
    is_text = problem.is_text and len(_turns(attempt)) == 1 and not signature.reads_messages
    return trl_columns(problem) | {
        "prompts": problem.messages[-1]["content"] if is_text else problem.messages,
        "completions": attempt.reply.text if is_text else _turns(attempt),
        "completion_ids": list(attempt.ids),
    }


def _verl_values(attempt: Attempt) -> dict[str, Any]:
    row, turns = attempt.problem.row, _turns(attempt)
    extra = row.get("extra_info") or {}
    added = {"num_turns": len(turns) + 1, "rollout_reward_scores": {}}  # verl counts the prompt as a turn
    return {
        "data_source": row.get("data_source"),
        "solution_str": "\n".join(turn["content"] or "" for turn in turns),
        "ground_truth": ground_truth(attempt.problem),
        "extra_info": extra | added if isinstance(extra, dict) else extra,
    }


def _turns(attempt: Attempt) -> list[dict[str, Any]]:
    return list(attempt.turns) or [{"role": "assistant", "content": attempt.reply.text}]


def _as_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [row[name] for row in rows] for name in rows[0]}
