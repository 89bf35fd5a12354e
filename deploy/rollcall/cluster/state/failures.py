"""Classifies a failure, and gives the log lines that show it and what to change."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rollcall.fit.symptoms import STOP_SIGN
from rollcall.wording import inert

FailureKind = Literal[
    "gpu-memory",
    "host-memory",
    "disk",
    "import",
    "overlay",
    "launch",
    "time-out",
    "node",
    "nccl",
    "stall",
    "gate",
    "halving",
    "budget",
    "user-code",
    "sick",
    "damaged",
    "stopped",
    "other",
]
_SHOWN_LINES = 12

_ADVICE: dict[FailureKind, str] = {
    "gpu-memory": "Lower max-tokens-per-gpu, max-response-len or rollout.gpu-memory-utilization, or use a larger GPU. "
    "`submit --continue` then goes on from the last checkpoint.",
    "host-memory": "If someone killed it, `rollcall retry` resumes it. Otherwise it needs more host memory: in Slurm, "
    "set the runner's `sbatch: {mem: ...}`. `optimizer: cpu-adam` takes the most.",
    "disk": "Free space or quota in the runs folder, or move it with ROLLCALL_RUNS; then `rollcall retry`.",
    "import": "Point ENROOT_TEMP_PATH at a node-local disk with room for the unpacked image (50 GB for vLLM), and see "
    "that the node reaches the registry. `rollcall images import` imports ahead, on a machine that does.",
    "overlay": "See that the node reaches a package index, and that the image's Python fits "
    "images/overlay-requirements.txt. `rollcall images import` builds the overlay ahead, on a machine that does.",
    "launch": "Run `rollcall doctor` on a compute node. With `launcher: none`, install any missing module there; in a "
    "container, run `rollcall images add PACKAGE`.",
    "time-out": "Raise the time limit, so that the job can start, finish a step and save within it.",
    "node": "The node was at fault, not the job: `rollcall retry` resumes it.",
    "nccl": "Set NCCL_DEBUG=INFO and `rollcall retry`; if one node keeps failing, add `sbatch: {exclude: NODE}`.",
    "stall": "Look at the place named first; logs/attempts/ has each rank's stack. If the job was only slow, raise the "
    "runner's stall-minutes and `submit --rerun-failed`.",
    "gate": "Submit again once the gate's jobs are fixed or complete, or override it with `submit --skip-gate`.",
    "halving": "Correct the scenario's `halving`, or remove it, and submit again. The jobs go on where they are.",
    "budget": "`rollcall retry` goes on from the last checkpoint, with a whole budget of its own.",
    "user-code": "Fix the file or the setting, and `rollcall submit --continue` goes on from the last checkpoint. If "
    "the cause has passed, such as a server that was down, `rollcall retry` does.",
    "sick": "A retry stops again unless the cause has passed. To train on regardless, take the symptom out of "
    "`stop-on`, and submit.",
    "damaged": "Restore the file, or `rollcall retry` writes it anew from the last checkpoint. The model is kept.",
    "stopped": "`rollcall retry` resumes it.",
    "other": "",
}

# The first that matches wins: running out of memory also breaks NCCL, for one.
_SIGNS: dict[FailureKind, str] = {
    "gpu-memory": r"CUDA out of memory|OutOfMemoryError|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|No available memory for the cache blocks|Free memory on device .* is less than desired",
    "host-memory": r"oom[-_]kill|\bMemoryError|Cannot allocate memory|can't allocate memory|Exceeded job memory"
    r"|the host ran out of memory",
    "disk": r"No space left on device|Disk quota exceeded",
    "node": r"uncorrectable ECC|GPU has fallen off the bus|DUE TO NODE FAILURE",
    "nccl": r"NCCL error|nccl(Unhandled|System|Internal|Remote)\w*Error|Watchdog caught collective",
    "time-out": r"DUE TO TIME LIMIT",
}

_SLURM_STATES: dict[str, FailureKind] = {
    "TIMEOUT": "time-out",
    "OUT_OF_MEMORY": "host-memory",
    "NODE_FAIL": "node",
    "BOOT_FAIL": "node",
}


class Failure(NamedTuple):
    kind: FailureKind
    message: str
    lines: Sequence[str]
    advice: str


def failure(kind: FailureKind, message: str, log: str = "") -> Failure:
    return Failure(kind, message, _lines(log)[-_SHOWN_LINES:], _ADVICE[kind])


def classify(message: str, log: str, otherwise: FailureKind) -> Failure:
    """Finds a failure's class in its message or log. If no known sign is there, the class is `otherwise`."""
    if message.startswith(STOP_SIGN):
        return failure("sick", message)
    lines = _lines(log)
    for kind, sign in _SIGNS.items():
        shown = [line for line in lines if re.search(sign, line)]
        if shown or re.search(sign, message):
            return Failure(kind, message, shown[:_SHOWN_LINES], _ADVICE[kind])
    return failure(otherwise, message, log)


def of_vanished_job(slurm_state: str | None, log: str) -> Failure:
    message = f"The job ended without a result{f'; Slurm says {slurm_state}' if slurm_state else ''}."
    if slurm_state in _SLURM_STATES:
        return failure(_SLURM_STATES[slurm_state], message, log)
    return classify(message, log, "stopped")


def failure_body(failure: Failure) -> str:
    lines = [failure.message, *(f"| {line}" for line in failure.lines), failure.advice]
    return textwrap.indent(inert("\n".join(filter(None, lines))), "  ")


def _lines(log: str) -> list[str]:
    return [line.rstrip()[:400] for line in log.splitlines() if line.strip()]
