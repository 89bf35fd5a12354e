"""Turns what `vllm bench serve` saves, or a client with the same format, into the job's summary and serving.jsonl."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder, discard, write_atomically
from rollcall.spec.claims import claimed
from rollcall.spec.serving import RESULTS, ServingSummary
from rollcall_runner.runtime.errors import JobError

RESULT_NAME = "result"
_NEEDED = ("completed", "output_throughput", "median_tpot_ms")
_TIMES = {"ttft": "ttft", "tpot": "tpot", "e2el": "latency"}
_STATISTICS = {"median": "p50", "p90": "p90", "p99": "p99"}
_FIX = "The client must save it, with `--save-result --result-dir` and `--result-filename`."


def result_folder(folder: RunFolder, node: int = 0) -> Path:
    """Returns an empty folder, so that no earlier attempt counts. Only the first node's is part of the result."""
    results = folder.logs / "attempts" / f"script-{node}" if node else _results(folder)
    with contextlib.nullcontext() if node else claimed(folder):
        if not node:
            discard(folder.serving)
        results.mkdir(parents=True, exist_ok=True)
        for path in list(results.iterdir()):  # the folder itself stays, since a container may have it as /workspace
            discard(path)
    return results


def record_result(spec: JobSpec, folder: RunFolder) -> dict[str, Any]:
    """Writes serving.jsonl from a benchmark's results, and returns the summary.

    A multi-node job has a file for each concurrency, and the summary of its highest.
    """
    conc = spec.serving.conc
    names = {conc: RESULT_NAME} if isinstance(conc, int) else {each: f"{RESULT_NAME}_{each}" for each in conc}
    results = {each: _read(_results(folder) / f"{name}.json") for each, name in sorted(names.items())}
    lines = [
        ServingSummary(each, its["output_throughput"], 1000 / its["median_tpot_ms"]) for each, its in results.items()
    ]
    with claimed(folder):
        write_atomically(folder.serving, "".join(json.dumps(dataclasses.asdict(line)) + "\n" for line in lines))
    result, throughput, user_speed = results[max(results)], lines[-1].output_tokens_per_s, lines[-1].user_tokens_per_s
    summary = {"requests": result["completed"], "output_tokens_per_s": throughput, "user_tokens_per_s": user_speed}
    for name, key in (("output", "output_throughput"), ("total", "total_token_throughput")):
        if spec.gpus and _is_positive(result.get(key)):
            summary[f"{name}_tokens_per_s_per_gpu"] = result[key] / spec.gpus
    for theirs, ours in _TIMES.items():
        for statistic, percentile in _STATISTICS.items():
            if _is_positive(milliseconds := result.get(f"{statistic}_{theirs}_ms", 0)):
                summary[f"{ours}_{percentile}_s"] = milliseconds / 1000
    if _is_positive(accepted := result.get("spec_decode_acceptance_length")):
        summary["accepted_tokens_per_pass"] = accepted
    return summary


def _results(folder: RunFolder) -> Path:
    return folder.root / RESULTS


def _read(path: Path) -> dict[str, Any]:
    try:
        result = dict(json.loads(path.read_bytes()))
    except FileNotFoundError as error:
        raise JobError(f"The benchmark ended without writing {path}. {_FIX}") from error
    except (OSError, ValueError, TypeError) as error:
        raise JobError(f"{path} is no JSON object ({error}). {_FIX}") from error
    # The client exits with 0 whatever became of its requests, and its figures leave the failed ones out.
    sent, completed = result.get("num_prompts"), result.get("completed")
    if type(sent) is int and type(completed) is int and completed < sent:
        cause = next((str(error).strip().splitlines()[-1] for error in result.get("errors") or () if error), None)
        first = f" The first: {cause}." if cause else ""
        raise JobError(f"{sent - completed} of {sent} requests failed.{first} See the server's log.")
    if lacking := [key for key in _NEEDED if not _is_positive(result.get(key))]:
        raise JobError(f"{path} has no positive `{lacking[0]}`. {_FIX}")
    return result


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
