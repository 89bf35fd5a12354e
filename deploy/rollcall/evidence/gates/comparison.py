"""Compares runs that were named by hand, finding the arm and the gate where they are not given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rollcall.checks.gate_needs import CODE, REPEAT_SETTINGS
from rollcall.evidence.comparable import differing_settings
from rollcall.evidence.gates.judge import judge_arms
from rollcall.evidence.run import EVAL_LOSS, Run, described
from rollcall.evidence.verdict import GateReport
from rollcall.spec import UserError
from rollcall.spec.settings import GateSettings
from rollcall.sweep.axes import flatten


def compare(
    arms: Sequence[Sequence[Run]], options: Mapping[str, Any], varied: Sequence[str], across_code: bool = False
) -> GateReport:
    """Judges arms against the first, the baseline.

    `options` are a gate's keys; `varied` is what the runs may differ in.
    """
    folders = [run.folder.root.resolve() for runs in arms for run in runs]
    if twice := [folder for index, folder in enumerate(folders) if folder in folders[:index]]:
        raise UserError(f"{twice[0]} is given twice. A run can be in one arm only, once.")
    own = _own_gate(arms, options)
    arm = list(varied) or [name for side in ("baseline", "candidate") for name in flatten(own.get(side, {}))]
    arm = arm or (["logp"] if options.get("kind") == "kernel" else _only_difference(arms))
    is_kernel_pair = arm == ["logp"] and arms[1][0].folder.fixed_samples.exists()
    gate = GateSettings({"kind": "kernel" if is_kernel_pair else "paired", **own, **options})
    if gate.kind != "metrics" and any(run.spec.scenario == "sft" for runs in arms for run in runs):
        gate = _by_held_out_loss(options)
    if gate.kind == "metrics" and not gate.require:
        raise UserError("a gate on metrics needs a requirement. Add one, such as --require 'perf/step_s lower 5%'.")
    named = [(_name(runs[0], arm), runs) for runs in arms]
    return judge_arms(gate, named[0], named[1:], [*arm, *[CODE] * across_code])


def _by_held_out_loss(options: Mapping[str, Any]) -> GateSettings:
    if options:
        fix = "Leave out --gate and --min-gain, or give one such as --require 'eval/loss lower 2%'."
        raise UserError(f"an `sft` job has no rewards for a `{options.get('kind', 'paired')}` gate to judge. {fix}")
    lower = {"metric": EVAL_LOSS, "is": "lower"}
    return GateSettings({"kind": "metrics", "require": [lower], "min-steps": 1, "warm-up": 0})


def _own_gate(arms: Sequence[Sequence[Run]], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the gate that the jobs were submitted with, if these are its arms and no other kind is asked for."""
    if not (gate := arms[1][0].gate):
        return {}
    sides = ["baseline", *["candidate"] * (len(arms) - 1)]
    if not all(run.has(flatten(gate[side])) for side, runs in zip(sides, arms, strict=True) for run in runs):
        return {}
    same_kind = GateSettings(gate | dict(options)).kind == GateSettings(gate).kind
    return gate if same_kind else {side: gate[side] for side in sides}


def _only_difference(arms: Sequence[Sequence[Run]]) -> list[str]:
    """Names the one setting in which the arms differ. With several it names none, and the runs are then refused."""
    names = {name for runs in arms[1:] for name in differing_settings(arms[0][0], runs[0])}
    if len(arms[0]) > 1:
        names -= set(REPEAT_SETTINGS)
    return list(names) if len(names) == 1 else []


def _name(run: Run, arm: Sequence[str]) -> str:
    return described({name: run.settings[name] for name in arm if name in run.settings}) or run.id
