"""Reads a run folder for gates and reports. Each file is read when it is first needed, and once."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jsonschema_rs
import numpy as np

from rollcall.config.schema import source
from rollcall.evidence import rescoring
from rollcall.evidence.columns import Column, read_columns
from rollcall.evidence.objects import FIX_DAMAGE, complete_lines, read_object, typed
from rollcall.spec import RESULT_VERSION, JobResult, JobSpec, RunFolder, UserError
from rollcall.spec.eval_sets import Measure, measures
from rollcall.spec.lineage import lineage_of, of_own_curve
from rollcall.spec.lookup import Keys, Source, planned_steps, with_data_sources
from rollcall.spec.manifest import MANIFEST_VERSION, file_entry
from rollcall.sweep.axes import flatten
from rollcall.sweep.identity import as_written
from rollcall.sweep.select import shown

REWARD = "rollout/reward_mean"
EVAL_BEFORE, EVAL = "eval_initial/reward_mean", "eval/reward_mean"
FAILURES = ("rollout/reward_failures", "rollout/environment_failures")
FAILED = "rollout/failed_share"
FAILURES_BEFORE, EVAL_FAILURES = "eval_initial/failures", "eval/failures"
TRUNCATED_BEFORE, EVAL_TRUNCATED = "eval_initial/truncated_share", "eval/truncated_share"
LENGTH, TRUNCATED, TIED = "rollout/response_len_mean", "rollout/truncated_share", "rollout/tied_groups"
LOSS = "train/loss"
EVAL_LOSS_BEFORE, EVAL_LOSS = "eval_initial/loss", "eval/loss"
GRAD_NORM = "train/grad_norm"
# The report draws each of these under its title, where a job has it.
OF_UPDATES = {
    "Entropy in nats": "train/entropy",
    "Learning rate": "train/lr",
    "Share of tokens that were clipped": "train/clipped_share",
    "Largest ratio to the old weights": "train/ratio_max",
    "Largest ratio of trainer to engine": "train/rollout_ratio_max",
    "Share of importance weights that were cut": "train/rollout_capped_share",
    "KL divergence from the starting model": "train/kl",
    "KL divergence from the teacher": "train/teacher_kl",
}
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
    *(EVAL_BEFORE, EVAL, EVAL_LOSS_BEFORE, EVAL_LOSS, TOKENS_PER_S, STEP_S, LOGPROB_S, PEAK_VRAM, *PHASES),
    *(LENGTH, TRUNCATED, TIED, FAILED, "rollout/staleness", *OF_UPDATES.values()),
    *(*FAILURES, FAILURES_BEFORE, EVAL_FAILURES, TRUNCATED_BEFORE, EVAL_TRUNCATED),
)


class Run:
    """Reads one job's run folder. A damaged file raises a UserError when it is read, so that no figure rests on it."""

    def __init__(self, root: Path) -> None:
        self.folder = RunFolder(root)
        if not self.folder.spec.is_file():
            raise UserError(f"{root} has no spec.json: it is no run folder, or its job has not started.")
        self.spec = typed(vars(JobSpec.read(self.folder.spec)), JobSpec, str(self.folder.spec))
        self.gate = self.spec.provenance.get("gate")  # that of its scenario, when it was submitted
        if self.gate is not None and not _gate_validator().is_valid(self.gate):
            raise UserError(f"{self.folder.spec}: its `gate` is none that this Rollcall knows. {FIX_DAMAGE}")
        self.id = self.spec.id
        try:
            self.settings = flatten(with_data_sources(self.spec.settings, self._as_written)) | as_written(self.spec)
            self.measures = (measures(self.spec.rl) if self.spec.scenario == "rl" else []) or [Measure()]
            self.lineage = lineage_of(self.spec)
            self.history = "; ".join(link.text for link in self.lineage)
            # The steps up to this one were trained with other settings or code.
            self.foreign_steps = max(
                (int(k.step or 0) for k in of_own_curve(self.lineage) if k.how != "extended"), default=0
            )
        except (TypeError, AttributeError, ValueError, LookupError) as error:
            raise UserError(f"{self.folder.spec}: its settings cannot be read ({error}). {FIX_DAMAGE}") from error
        self.outdated = ""  # why its results are no longer current, which `mark_outdated` fills in
        self._columns: dict[str, Column] = {}

    def column(self, name: str) -> Column:
        if not self._columns:
            self._columns = self._without_failed_samples(self._read_metrics(name))
        elif name not in self._columns:
            self._columns[name] = read_columns(self.folder.metrics, (name,))[name][: self.steps_done]
        return self._columns[name]

    @functools.cached_property
    def reward_parts(self) -> list[str]:
        """Names the metrics of the reward's parts. Searching the text is much faster than parsing each line."""
        found = dict.fromkeys(re.findall(rb'"reward/(?:[^"\\]|\\.)*"', complete_lines(self.folder.metrics)))
        return [json.loads(name) for name in found if self.steps_done]

    @property
    def steps_done(self) -> int:
        return len(self.column("step"))

    @functools.cached_property
    def result(self) -> JobResult | None:
        path = self.folder.result
        fields = read_object(path, RESULT_VERSION)
        result = None if fields is None else typed(fields, JobResult, str(path))
        if result and result.succeeded:  # a failure may be the host's, written after the manifest
            self.check_intact(path)
        return result

    @functools.cached_property
    def manifest(self) -> dict[str, Any] | None:
        return read_object(self.folder.manifest, MANIFEST_VERSION)

    @functools.cached_property
    def inventory(self) -> dict[str, Any]:
        """Returns the files that the job left, by their path in its folder. It is empty until the job has ended."""
        files = (self.manifest or {}).get("files")
        return files if isinstance(files, dict) else {}

    def check_intact(self, path: Path) -> None:
        """Refuses a file that differs from the manifest.

        Call it after reading, whose errors are better: they name a line.
        """
        recorded = self.inventory.get(path.relative_to(self.folder.root).as_posix())
        if recorded and not path.exists():
            raise UserError(f"{path}: the job left this file, and it is gone. {FIX_DAMAGE}")
        if recorded and recorded != file_entry(path.resolve()):
            raise UserError(f"{path}: it has changed since the job ended. {FIX_DAMAGE}")

    def has(self, settings: Mapping[str, Any]) -> bool:
        return all(self.settings.get(name) == value for name, value in settings.items())

    def _as_written(self, keys: Keys, source: Source) -> Source:
        """Returns a data source as an arm would name it: with the user's path, and without a mix's added revision."""
        path = self.spec.provenance.get("paths", {}).get(".".join(keys), source["path"])
        return {key: value for key, value in source.items() if key != "revision" or "mix" not in keys} | {"path": path}

    def _read_metrics(self, name: str) -> dict[str, Column]:
        # Both are read before the metrics, since the job may end meanwhile.
        has_ended, succeeded = bool(self.inventory), self.result and self.result.succeeded
        path, planned = self.folder.metrics, planned_steps(self.spec.settings)
        columns = read_columns(path, (*_READ_TOGETHER, name))
        steps = columns["step"].data
        if (astray := np.flatnonzero(steps != np.arange(len(steps)))).size:
            cause = f"step {steps[astray[0]] + 1:g} stands where step {astray[0] + 1} belongs"
            raise UserError(f"{path}:{astray[0] + 1}: {cause}. {FIX_DAMAGE}")
        if succeeded and self.spec.is_training and planned is not None and len(steps) != planned:
            raise UserError(f"{path}: it has {len(steps):,} steps, and the job ran {planned}. {FIX_DAMAGE}")
        if has_ended:
            self.check_intact(path)
        return columns

    def _without_failed_samples(self, columns: dict[str, Column]) -> dict[str, Column]:
        failed = columns[FAILURES[0]].filled(0) + columns[FAILURES[1]].filled(0)
        steps = np.flatnonzero(failed > 0)
        if steps.size and rescoring.counted_as_zero(self.folder.samples / f"step-{steps[0]:06}.jsonl"):
            columns[REWARD] = rescoring.training_means(columns[REWARD], failed, self.settings)
        for mean, count, later in ((EVAL_BEFORE, FAILURES_BEFORE, 0), (EVAL, EVAL_FAILURES, 1)):
            for step in np.flatnonzero(columns[count].filled(0) > 0):
                if not rescoring.counted_as_zero(samples := self.folder.samples / f"eval-{step + later:06}.jsonl"):
                    break
                columns[mean][step] = rescoring.held_out_mean(columns[mean][step], columns[count][step], samples)
        return columns


def described(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={shown(value)}" for name, value in settings.items())


@functools.cache
def _gate_validator() -> Any:
    """Builds the config's schema, but for the arms, whose settings need not exist any more."""
    definitions = source("master")["definitions"]
    own = {"requirement": definitions["requirement"], "rl-row": {"type": "object"}}
    return jsonschema_rs.Draft7Validator(definitions["rl"]["properties"]["gate"] | {"definitions": own})
