"""The corrected faults that touch earlier results, which are `outdated` therefore."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rollcall.spec import JobSpec, RunFolder

_LEFT_OUT = re.compile(
    rb"(\d+) of (\d+) prompts pass max-prompt-len \d+ and are left out|(\d+) prompts; model ",
)
_LOG_BYTES = 2**22  # the prompts are counted before anything long is logged
_FAILURES = re.compile(
    rb'"(?:rollout/reward_failures|rollout/environment_failures|eval(?:_initial)?/failures)": *[1-9]'
)


class Fault(NamedTuple):
    text: str
    scenarios: tuple[str, ...]
    touches: Callable[[JobSpec, RunFolder], object]


def _has_built_in_score(spec: JobSpec, folder: RunFolder) -> bool:
    if spec.settings.get("reward") not in ("math", "exact"):
        return False
    modules = [name for name in spec.provenance.get("files", ()) if name.endswith(".py")]
    sources = (_bytes(root / name) for name in modules for root in (folder.inputs, Path(spec.project_dir)))
    return not ("environment" in spec.settings and any(re.search(rb"\n\s+def reward\(", text) for text in sources))


def _has_wide_gspo_clips(spec: JobSpec, _: RunFolder) -> bool:
    return [spec.settings.get(name) for name in ("algorithm", "clip-low", "clip-high")] == ["gspo", 0.2, 0.28]


def _has_truncated_sampling(spec: JobSpec, _: RunFolder) -> object:
    return spec.settings.get("top-p", 1) < 1 or spec.settings.get("top-k") or spec.settings.get("bad-words")


def _has_failed_samples(spec: JobSpec, folder: RunFolder) -> object:
    return spec.settings.get("on-failure") == "skip" and _FAILURES.search(_bytes(folder.metrics))


def _evaluated_training_file(spec: JobSpec, _: RunFolder) -> bool:
    contents = spec.provenance.get("contents", {})
    return len(contents.get("data") or "") == 64 and contents["data"] == contents.get("eval.data")  # a commit has 40


def _left_out_held_out_prompts(spec: JobSpec, folder: RunFolder) -> bool:
    """The log has the same words for training prompts, so the numbers that were kept tell the two apart."""
    if "data" not in spec.settings.get("eval", {}):
        return False
    found = _LEFT_OUT.findall(_bytes(folder.logs / "job.log", _LOG_BYTES))
    kept = {(int(total) - int(left), total) for left, total, _ in found if total}
    trained = {int(count) for _, _, count in found if count}
    return len(kept) > 1 or any(count not in trained or count == _evaluated_prompts(folder) for count, _ in kept)


def _evaluated_prompts(folder: RunFolder) -> int | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        lines = _bytes(max(folder.samples.glob("eval-*.jsonl"))).splitlines()
        return len({json.loads(line)["prompt_index"] for line in lines})
    return None


def _bytes(path: Path, most: int = -1) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(most)
    return b""


# A job notes how long this table was when it was submitted, so add rows only at the end.
FAULTS = (
    Fault("the built-in rewards misjudged some replies", ("rl", "replay"), _has_built_in_score),
    Fault("GSPO's default clips never acted", ("rl",), _has_wide_gspo_clips),
    Fault("weight decay shrank the norms too", ("rl",), lambda spec, _: spec.settings.get("weight-decay")),
    Fault("the trainer ignored `top-p`, `top-k` and `bad-words`", ("rl",), _has_truncated_sampling),
    Fault("failed samples counted as a score of 0", ("rl",), _has_failed_samples),
    Fault("the evaluation left out long prompts", ("rl",), _left_out_held_out_prompts),
    Fault("the evaluation scored the training file", ("rl",), _evaluated_training_file),
)


def faults_of(spec: JobSpec, folder: RunFolder) -> list[str]:
    """Those that were corrected after the job was submitted. Of a spec that was written by hand, nothing is known."""
    if "submitted_with" not in spec.provenance:
        return []
    later = FAULTS[spec.provenance.get("corrections", 0) :]
    return [fault.text for fault in later if spec.scenario in fault.scenarios and fault.touches(spec, folder)]
