"""A run folder, as gates and reports read it. Each file is read when it is first needed, and once."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jsonschema_rs

from rollcall.config.schema import source
from rollcall.evidence.columns import Column, read_columns
from rollcall.evidence.objects import MEND, read_object, typed
from rollcall.spec import JobResult, JobSpec, RunFolder, UserError
from rollcall.spec.manifest import MANIFEST_VERSION
from rollcall.sweep.axes import flatten
from rollcall.sweep.select import shown

REWARD = "rollout/reward_mean"
EVAL_BEFORE, EVAL = "eval_initial/reward_mean", "eval/reward_mean"
LOSS = "train/loss"
GRAD_NORM = "train/grad_norm"
LOGPROB = "train/logprob_mean"
GAP = "train/rollout_logprob_abs_diff"
FALLBACKS = "train/rl_kernel_fallback_count"
FUSED_CALLS = "train/rl_kernel_linear_logp_call_count_delta"
FUSED_TOKENS = "train/rl_kernel_linear_logp_token_count_delta"
TOKENS_PER_S = "rollout/tokens_per_s"
STEP_S = "perf/step_s"
LOGPROB_S = "perf/logprob_s"
PEAK_VRAM = "perf/peak_vram_bytes"
PHASES = ("perf/rollout_s", "perf/reward_s", "perf/train_s", "perf/weight_sync_s")
_READ_TOGETHER = (
    *(REWARD, LOSS, GRAD_NORM, LOGPROB, GAP, FALLBACKS, FUSED_CALLS, FUSED_TOKENS),
    *(EVAL_BEFORE, EVAL, TOKENS_PER_S, STEP_S, LOGPROB_S, PEAK_VRAM, *PHASES),
)


class Run:
    def __init__(self, root: Path) -> None:
        self.folder = RunFolder(root)
        if not self.folder.spec.is_file():
            raise UserError(f"{root} has no spec.json: it is no run folder, or its job has not started.")
        self.spec = typed(vars(JobSpec.read(self.folder.spec)), JobSpec, str(self.folder.spec))
        self.gate = self.spec.provenance.get("gate")  # that of its scenario, when it was submitted
        if self.gate is not None and not _gate_validator().is_valid(self.gate):
            raise UserError(f"{self.folder.spec}: its `gate` is none that this Rollcall knows. {MEND}")
        self.id = self.spec.id
        self.settings = flatten(self.spec.settings)
        self._columns: dict[str, Column] = {}

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns |= read_columns(self.folder.metrics, (name,) if self._columns else (*_READ_TOGETHER, name))
        return self._columns[name]

    @property
    def steps_done(self) -> int:
        return len(self.column("step"))

    @functools.cached_property
    def result(self) -> JobResult | None:
        return JobResult.read(self.folder.result) if self.folder.result.exists() else None

    @functools.cached_property
    def manifest(self) -> dict[str, Any] | None:
        return read_object(self.folder.manifest, MANIFEST_VERSION)

    def has(self, settings: Mapping[str, Any]) -> bool:
        return all(self.settings.get(name) == value for name, value in settings.items())


def described(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={shown(value)}" for name, value in settings.items())


@functools.cache
def _gate_validator() -> Any:
    """The config's schema, but for the arms, whose settings need not exist any more."""
    definitions = source("master")["definitions"]
    own = {"requirement": definitions["requirement"], "rl-row": {"type": "object"}}
    return jsonschema_rs.Draft7Validator(definitions["rl"]["properties"]["gate"] | {"definitions": own})
