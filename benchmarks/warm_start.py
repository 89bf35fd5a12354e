"""Measures a one-step job with empty compile caches, and then with those that it has archived.

Run `python -m benchmarks.warm_start MODEL`. Each job has another seed and temporary folder, as on another node.
It uses a GPU where there is one; for vLLM's CPU build, name its Python in ROLLCALL_VLLM_PYTHON.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.compiled import ARCHIVES_VARIABLE, WORK_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hub")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the archives and logs; a later run then starts warm")
    parser.add_argument("--set", type=json.loads, default={}, metavar="JSON", help="further settings of the jobs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        (archives := folder / str(os.getuid())).mkdir(mode=0o700, parents=True, exist_ok=True)
        rows = (json.dumps({"prompt": f"Name {number} animals.", "answer": ""}) for number in range(8))
        (folder / "prompts.jsonl").write_text("\n".join(rows))
        (folder / "rewards.py").write_text("def checksum(completion, answer):\n    return sum(completion.encode())\n")
        for _ in range(args.jobs):
            caches = "warm" if any(archives.iterdir()) else "cold"
            model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
            figures = _run(model, args.set, folder, archives)
            size = sum(file.stat().st_size for file in archives.iterdir())
            print(json.dumps({"caches": caches, **figures, "archive_mb": round(size / 1e6, 1)}), flush=True)


def _run(model: str, changes: dict[str, object], project: Path, archives: Path) -> dict[str, float]:
    run, gpus = RunFolder(Path(tempfile.mkdtemp(prefix="run-", dir=project))), int(bool(shutil.which("nvidia-smi")))
    settings = {"data": {"path": "prompts.jsonl"}, "reward": "rewards:checksum", "steps": 1, "save-interval": 0}
    settings |= {"prompts-per-step": 2, "samples-per-prompt": 4, "global-batch-size": 8}
    settings |= {"max-prompt-len": 64, "max-response-len": 16, "seed": len(list(project.glob("run-*")))}
    settings |= {"rollout": {"engine": "vllm", "gpu-memory-utilization": 0.1}} | changes
    JobSpec("start", "start", "rl", model, "bf16", "vllm", gpus, 1, settings, project_dir=str(project)).write(run.spec)
    with tempfile.TemporaryDirectory() as node, (run.root / "job.log").open("w") as log:
        variables = {"TMPDIR": node, WORK_VARIABLE: tempfile.mkdtemp(dir=node), ARCHIVES_VARIABLE: str(archives)}
        started = time.time()
        command = [sys.executable, "-m", "rollcall_runner", str(run.root)]
        if subprocess.call(command, env=os.environ | variables, stdout=log, stderr=log):
            sys.exit((run.root / "job.log").read_text())
    first_step_s = run.read_metrics()[0]["perf/step_s"]
    to_its_end_s = (run.samples / "step-000000.jsonl").stat().st_mtime - started
    return {"to_first_steps_end_s": round(to_its_end_s, 1), "first_step_s": round(first_step_s, 1)}


if __name__ == "__main__":
    main()
