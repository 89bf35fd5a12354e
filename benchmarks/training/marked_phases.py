"""Runs the real runner on one rank, and notes in phases.jsonl when each phase ran and what PyTorch then held."""

import functools
import json
import time
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall_runner import __main__ as runner
from rollcall_runner.runtime.interrupts import exit_soon

_run_rank = runner._run_rank


def mark_phases(marks: Path) -> None:
    import torch

    from rollcall_runner.rl import job
    from rollcall_runner.rl.stream import SampleStream
    from rollcall_runner.rollout.vllm.engine import VllmEngine
    from rollcall_runner.training.checkpoints import Checkpoints
    from rollcall_runner.training.trainer import Trainer

    peaks = {"tensors": 0, "cached": 0}
    reset = torch.cuda.reset_peak_memory_stats

    def note_and_reset(*device: Any) -> None:
        """The job resets PyTorch's peaks too, within a phase."""
        now = {"tensors": torch.cuda.max_memory_allocated(), "cached": torch.cuda.max_memory_reserved()}
        peaks.update({name: max(size, peaks[name]) for name, size in now.items()})
        reset(*device)

    def mark(phase: str, owner: Any, name: str) -> None:
        action = getattr(owner, name)

        @functools.wraps(action)
        def marked(*arguments: Any, **options: Any) -> Any:
            reset()
            peaks.update(tensors=0, cached=0)
            began = time.time()
            result = action(*arguments, **options)
            note_and_reset()
            with marks.open("a") as file:
                print(json.dumps({"phase": phase, "from": began, "to": time.time()} | peaks), file=file)
            return result

        setattr(owner, name, marked)

    torch.cuda.reset_peak_memory_stats = note_and_reset
    mark("start-up", Trainer, "__init__")
    mark("fixed samples", job, "try_both_paths")
    mark("training", Trainer, "update")
    mark("weight sync", Trainer, "offload_all_but_weights")
    mark("weight sync", VllmEngine, "load_weights")  # not the wake-up of the KV cache, which is generation's
    mark("generation", SampleStream, "take")
    mark("save", Checkpoints, "save")
    mark("resume", Checkpoints, "restore")
    mark("export", job, "export_trained")


def run_rank(spec: JobSpec, folder: RunFolder, *others: Any) -> Any:
    """Imports torch only now, when the runner has set its variables."""
    mark_phases(folder.root / "phases.jsonl")
    return _run_rank(spec, folder, *others)


if __name__ == "__main__":
    runner._run_rank = run_rank
    exit_soon(runner.main())
