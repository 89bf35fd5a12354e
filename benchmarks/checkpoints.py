"""Measures how long a checkpoint holds up training: written at once, and in the background.

Run `python benchmarks/checkpoints.py MODEL_FOLDER`. It uses one rank, on a GPU where there is one, and saves below the
current folder. Without `--spare`, the background's figure holds only if a rollout outlasts the reading of the tensors.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import torch

from rollcall.spec.settings import RlSettings
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.trainer import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--spare", type=float, default=0, metavar="GIB", help="a copy on the GPU may take half")
    args = parser.parse_args()
    gc.freeze()  # A job does so after its imports, which a full collection would scan in nearly every save.
    team = Team(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))
    trainer = Trainer(team, args.model, torch.bfloat16, RlSettings({"global-batch-size": 64}))
    times = []
    with tempfile.TemporaryDirectory(dir=".") as run:
        checkpoints = Checkpoints(Path(run) / "checkpoints", 1, "bf16", keep=1, spare=args.spare * 2**30)
        for step in range(1, args.repeats + 1):
            started = time.perf_counter()
            checkpoints.save(trainer, step, in_background=True)
            begun = time.perf_counter() - started
            checkpoints.wait(until_whole=False)
            read = time.perf_counter() - started
            checkpoints.wait()
            times.append((begun, read, time.perf_counter() - started))
        size = sum(file.stat().st_size for file in Path(run).rglob("*.distcp"))
    begun, read, whole = map(statistics.median, zip(*times, strict=True))
    print(f"{size / 1e9:.2f} GB: whole after {whole:.2f} s, tensors read after {read:.2f} s")
    print(f"training is held up for {begun:.3f} s, {begun / whole:.1%} of a save that it waits for")


if __name__ == "__main__":
    main()
