"""Compares the fit estimate with a whole job's peaks in each phase, on one GPU and its host.

    python -m benchmarks.training.phases [MODEL]

The job has the pre-gate's settings and a real vLLM. It makes two steps and saves; then a new process resumes it.
Only its own processes are counted, but with other work on the GPU vLLM cannot size its cache: give --kv-cache-gib.
"""

import argparse
import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from rollcall.fit.disk import Disk
from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape
from rollcall.spec import JobSpec, RunFolder

PREGATE = {
    "data": {"path": "prompts.jsonl"},
    "reward": "untied:reward",
    "gpus": 1,
    "prompts-per-step": 2,
    "samples-per-prompt": 2,
    "global-batch-size": 4,
    "max-tokens-per-gpu": 4096,
    "max-response-len": 1024,
    "recompute": True,
    "grad-dtype": "bf16",
    "optimizer": "cpu-adam",
    "fixed-samples": True,
}
REWARD = "import zlib\ndef reward(completion, answer):\n    return zlib.crc32(completion.encode()) / 2**32\n"
_TOO_LARGE_TO_WALK = 4 * GIB  # such a process counts whole, since reading its page tables would hold it up
Reading = dict[str, Any]


@contextmanager
def watching() -> Iterator[list[Reading]]:
    """Reads what this process's descendants hold on the GPU and on the host, up to 20 times a second."""
    readings: list[Reading] = []
    is_over, gpu = threading.Event(), pynvml.nvmlDeviceGetHandleByIndex(0)

    def on_the_gpu() -> Reading:
        own = {each.pid for each in psutil.Process().children(recursive=True)}
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        return {"gpu": sum(each.usedGpuMemory for each in users if each.pid in own)}

    def on_the_host() -> Reading:
        return {"host": _resident()}

    def repeat(read: Callable[[], Reading]) -> None:
        while not is_over.wait(0.05):
            readings.append({"at": time.time()} | read())

    for read in (on_the_gpu, on_the_host):
        threading.Thread(target=repeat, args=(read,), daemon=True).start()
    try:
        yield readings
    finally:
        is_over.set()


def _resident() -> int:
    """Adds up the descendants' memory with shared pages counted once, as Slurm's limit counts them."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            size = process.memory_info().rss
            total += size if size > _TOO_LARGE_TO_WALK else process.memory_full_info().pss
    return total


def _save_model(name: str, folder: Path) -> None:
    from benchmarks.whole_step.random_model import save_random_model

    save_random_model(name, folder)


def _run(folder: RunFolder, model: Path, changes: dict[str, Any]) -> JobSpec:
    place = {"gpus": 1, "nodes": 1, "project_dir": str(folder.root.parent), "settings": PREGATE | changes}
    spec = JobSpec(
        id="phases", key="phases", scenario="rl", model=str(model), precision="bf16", framework="vllm", **place
    )
    spec.write(folder.spec)
    command = [sys.executable, "-m", "benchmarks.training.marked_phases", str(folder.root)]
    if subprocess.call(command, stdout=sys.stderr):
        print("The job failed: see above. These are the phases that it reached.", file=sys.stderr)
    return spec


def _engine(share: float, kv_cache_gib: float | None) -> dict[str, Any]:
    fixed = ["--kv-cache-memory-bytes", str(round(kv_cache_gib * GIB))] if kv_cache_gib else []
    return {"gpu-memory-utilization": share, "enforce-eager": True, "offload": "always", "extra-args": fixed}


def measure(name: str, project: Path, engine: dict[str, Any]) -> None:
    pynvml.nvmlInit()
    model, folder = project / "model", RunFolder(project / "run")
    folder.root.mkdir()
    (project / "prompts.jsonl").write_text("".join(f'{{"prompt": "Say {n}.", "answer": "{n}"}}\n' for n in range(8)))
    (project / "untied.py").write_text(REWARD)
    (saver := multiprocessing.Process(target=_save_model, args=(name, model))).start()  # its CUDA context ends with it
    saver.join()
    shape = ModelShape.of(json.loads((model / "config.json").read_bytes()))

    with watching() as readings:
        settings = _run(folder, model, {"steps": 2, "save-interval": 2, "rollout": engine}).rl
    memory = Memory(shape, settings, "bf16", pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total)
    _compare("fresh", memory, folder, readings)
    written = sum(path.stat().st_size for path in folder.checkpoints.rglob("*"))
    print(json.dumps({"disk_estimate_gib": Disk.of(shape, settings, "bf16").kept / GIB, "disk_gib": written / GIB}))

    folder.result.unlink()
    shutil.rmtree(folder.export)
    with watching() as readings:
        _run(folder, model, {"steps": 3, "save-interval": 0, "rollout": engine})
    _compare("resumed", memory, folder, readings)


def _compare(job: str, memory: Memory, folder: RunFolder, readings: list[Reading]) -> None:
    """Prints a line for each phase: the trainer's tensors, the GPU and the host, as estimated and at most."""
    marks = folder.root / "phases.jsonl"
    spans = [json.loads(line) for line in marks.read_text().splitlines()]
    marks.unlink()
    for phase in dict.fromkeys(span["phase"] for span in spans):
        its = [span for span in spans if span["phase"] == phase]
        during = [each for each in readings if any(span["from"] <= each["at"] <= span["to"] for span in its)]
        sizes = {
            "tensors_estimate": sum(memory.trainer_phases()[phase].values()),
            "tensors": max(span["tensors"] for span in its),
            "cached": max(span["cached"] for span in its),
            "gpu_estimate": sum(memory.phases()[phase].values()),
            "gpu": max((each.get("gpu", 0) for each in during), default=0),
            "host_estimate": sum(memory.host_phases(1)[phase].values()),
            "host": max((each.get("host", 0) for each in during), default=0),
        }
        row = {"job": job, "phase": phase, "s": round(sum(span["to"] - span["from"] for span in its), 1)}
        print(json.dumps(row | {key: round(size / GIB, 2) for key, size in sizes.items()}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="30B-A3B-4-layers", help="one of workload.MODELS")
    parser.add_argument("--engine-share", type=float, default=0.5, help="of the GPU's memory")
    parser.add_argument("--kv-cache-gib", type=float, help="by default, what vLLM finds left of its share")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(args.model, Path(scratch), _engine(args.engine_share, args.kv_cache_gib))
