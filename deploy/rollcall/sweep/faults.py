"""Lists the corrected faults that touch earlier results, and so make them `outdated`."""

from __future__ import annotations

import contextlib
import json
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.latex import swallowed_latex
from rollcall.spec.serving import script_names
from rollcall.sweep.data_traces import data_files, first_samples, is_misread_table, splits_in
from rollcall.sweep.model_traces import model_of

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
    if spec.setting("reward") not in ("math", "exact"):
        return False
    modules = [name for name in spec.provenance.get("files", ()) if name.endswith(".py")]
    sources = (_bytes(root / name) for name in modules for root in (folder.inputs, Path(spec.project_dir)))
    return not (
        spec.setting("environment") is not None and any(re.search(rb"\n\s+def reward\(", text) for text in sources)
    )


def _has_wide_gspo_clips(spec: JobSpec, _: RunFolder) -> bool:
    return spec.rl.algorithm == "gspo" and (spec.rl.clip_low, spec.rl.clip_high) == (0.2, 0.28)


def _has_truncated_sampling(spec: JobSpec, _: RunFolder) -> object:
    settings = spec.rl
    return settings.top_p < 1 or settings.top_k or settings.bad_words


def _has_failed_samples(spec: JobSpec, folder: RunFolder) -> object:
    return spec.rl.on_failure == "skip" and _FAILURES.search(_bytes(folder.metrics))


def _evaluated_training_file(spec: JobSpec, _: RunFolder) -> bool:
    contents = spec.provenance.get("contents", {})
    return len(contents.get("data") or "") == 64 and contents["data"] == contents.get("eval.data")  # a commit has 40


def _left_out_held_out_prompts(spec: JobSpec, folder: RunFolder) -> bool:
    """Says whether a job's log shows that long held-out prompts were dropped."""
    if not spec.rl.eval.data:
        return False
    found = _LEFT_OUT.findall(_bytes(folder.logs / "job.log", _LOG_BYTES))
    # The log has the same words for training prompts, so the numbers that were kept tell the two apart.
    kept = {(int(total) - int(left), total) for left, total, _ in found if total}
    trained = {int(count) for _, _, count in found if count}
    return len(kept) > 1 or any(count not in trained or count == _evaluated_prompts(folder) for count, _ in kept)


def _evaluated_prompts(folder: RunFolder) -> int | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        lines = _bytes(max(folder.samples.glob("eval-*.jsonl"))).splitlines()
        return len({json.loads(line)["prompt_index"] for line in lines})
    return None


def _ignored_a_split(spec: JobSpec, folder: RunFolder) -> bool:
    found = [(splits_in(file), wanted) for file, wanted in data_files(spec, folder)]
    return any(len(splits) > 1 or wanted not in ("train", "test", *splits) for splits, wanted in found)


def _misread_data(spec: JobSpec, folder: RunFolder) -> bool:
    files = [file for file, _ in data_files(spec, folder)]
    answers = [row["answer"] for row in first_samples(folder)] if ".parquet" in {f.suffix for f in files} else []
    return any(map(is_misread_table, files)) or any(map(_is_widened_float32, answers))


def _is_widened_float32(value: object) -> bool:
    return (
        isinstance(value, float) and len(repr(value)) > 12 and struct.unpack("f", struct.pack("f", value))[0] == value
    )


def _swallowed_latex(spec: JobSpec, folder: RunFolder) -> bool:
    return any(swallowed_latex(message["content"]) for message in _messages(spec, folder))


def _dropped_system_prompt(spec: JobSpec, folder: RunFolder) -> bool:
    has_one = any(message["role"] == "system" for message in _messages(spec, folder))
    return has_one and model_of(spec, folder).drops_system_message


def _wrapped_twice(spec: JobSpec, folder: RunFolder) -> bool:
    model, texts = model_of(spec, folder), [message["content"] for message in _messages(spec, folder)]
    marks = [token for token in model.special_tokens.values() if token in model.render(("user",))] if texts else []
    return any(mark in text for mark in marks if not re.search("think|tool|answer", mark) for text in texts)


def _scored_other_text(spec: JobSpec, folder: RunFolder) -> bool:
    """Says whether special tokens were hidden from the reward, or a reply ran past a turn's end that was no EOS."""
    if not (samples := first_samples(folder)):
        return False
    model = model_of(spec, folder)
    # Between an environment's turns stand the template's own tokens.
    between = model.render(("user", "assistant", "user")) if spec.rl.environment else ""
    hidden = {number for number, token in model.special_tokens.items() if token not in between}
    ending = model.end_of_turn if len(model.end_of_turn) > 2 else None
    return any(
        hidden.intersection(row["completion_ids"][:-1]) or (ending and ending in row["completion"]) for row in samples
    )


def _wrote_nothing(_: JobSpec, folder: RunFolder) -> object:
    return re.search(rb'"output_tokens_per_s": 0(\.0)?[,\s}]', _bytes(folder.result))


def _dropped_script_s_flags(spec: JobSpec, _: RunFolder) -> bool:
    prefix, decoding = spec.provenance["model_prefix"], spec.serving.spec_decoding
    names = script_names(spec.scenario, prefix, spec.precision, spec.runner, spec.framework, decoding)
    return not spec.serving.script and any(Path(spec.project_dir, name).is_file() for name in names)


def _messages(spec: JobSpec, folder: RunFolder) -> list[dict[str, str]]:
    system = spec.setting("data.system-prompt")
    found = [message for row in first_samples(folder) for message in row["messages"]]
    return found or ([{"role": "system", "content": system}] if system else [])


def _bytes(path: Path, most: int = -1) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(most)
    return b""


_WITH_DATA, _WITH_MODEL = ("rl", "replay"), ("rl", "replay", "fixed-seq-len")
# A job notes how long this table was when it was submitted, so add rows only at the end, and raise CORRECTIONS.
FAULTS = (
    Fault("the built-in rewards misjudged some replies", _WITH_DATA, _has_built_in_score),
    Fault("GSPO's default clips never acted", ("rl",), _has_wide_gspo_clips),
    Fault("weight decay shrank the norms too", ("rl",), lambda spec, _: spec.rl.weight_decay),
    Fault("the trainer ignored `top-p`, `top-k` and `bad-words`", ("rl",), _has_truncated_sampling),
    Fault("failed samples counted as a score of 0", ("rl",), _has_failed_samples),
    Fault("the evaluation left out long prompts", ("rl",), _left_out_held_out_prompts),
    Fault("the evaluation scored the training file", ("rl",), _evaluated_training_file),
    Fault("a data file's `split` was ignored", _WITH_DATA, _ignored_a_split),
    Fault("a table's rows, indentation or numbers were misread", _WITH_DATA, _misread_data),
    Fault("an escape damaged the prompt's LaTeX", _WITH_DATA, _swallowed_latex),
    Fault("the chat template dropped the system prompt", _WITH_DATA, _dropped_system_prompt),
    Fault("the chat template wrapped prompts twice", _WITH_DATA, _wrapped_twice),
    Fault("the prompts changed with the date", _WITH_DATA, lambda *job: "strftime_now" in model_of(*job).template),
    Fault("prompts ended in an end-of-text token", ("rl",), lambda *job: model_of(*job).ends_plain_prompts),
    Fault("the reward missed special tokens, or saw text past the turn's end", ("rl",), _scored_other_text),
    Fault("a stale index chose other weights", _WITH_MODEL, lambda *job: model_of(*job).has_stale_index),
    Fault("the model's own head was replaced by its embedding", ("rl",), lambda *job: model_of(*job).has_own_tied_head),
    Fault("a replay in which no token was written succeeded", ("replay",), _wrote_nothing),
    Fault("a row of InferenceX's ran without its script's flags", ("fixed-seq-len",), _dropped_script_s_flags),
)


def faults_of(spec: JobSpec, folder: RunFolder) -> list[str]:
    """Returns the faults that were corrected after the job was submitted. A hand-written spec has none."""
    if "submitted_with" not in spec.provenance:
        return []
    later = FAULTS[spec.provenance.get("corrections", 0) :]
    return [fault.text for fault in later if spec.scenario in fault.scenarios and _touches(fault, spec, folder)]


def _touches(fault: Fault, spec: JobSpec, folder: RunFolder) -> object:
    with contextlib.suppress(
        OSError, LookupError, TypeError, AttributeError, OverflowError
    ):  # a damaged file shows none
        return fault.touches(spec, folder)
    return False
