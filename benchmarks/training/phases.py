"""Compares the fit estimate with the trainer's peaks in each phase, on one GPU and its host.

    python -m benchmarks.training.phases [MODEL]

It has the pre-gate's settings, and no engine. The host's figures are the growth of the process's resident memory.
"""

import argparse
import collections
import json
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from benchmarks.training import workload

from rollcall.fit.disk import Disk
from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape
from rollcall_runner.kernel_check.path_trial import PathTrial
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.export import export_model
from rollcall_runner.training.trainer import Trainer

TOKENS = 4096
PREGATE = {"gpus": 1, "recompute": True, "grad-dtype": "bf16", "optimizer": "cpu-adam", "fixed-samples": True}


def peaks_of(action: Callable[[], object]) -> tuple[int, int]:
    """Returns the most that PyTorch held on the GPU, and that the process held on the host, during an action."""
    process, done, resident = psutil.Process(), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.01):
            resident.append(process.memory_info().rss)

    torch.cuda.reset_peak_memory_stats()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    action()
    done.set()
    watcher.join()
    return torch.cuda.max_memory_allocated(), max(resident, default=process.memory_info().rss)


def measure(name: str, scratch: Path) -> None:
    batch, model, team = workload.mixed_lengths(TOKENS), workload.checkpoint(name), workload.team()
    settings = workload.settings_for(batch, PREGATE | {"steps": 1, "rollout": {"offload": "always"}})
    shape = ModelShape.of(workload.config_of(name))
    memory = Memory(shape, settings, "bf16", torch.cuda.mem_get_info()[1])
    checkpoints, built = Checkpoints(scratch / "checkpoints", 1, "bf16"), []

    def offload() -> None:
        built[0].offload_all_but_weights()
        collections.deque(built[0].weights(), maxlen=0)
        built[0].offload_weights()
        built[0].reload()

    actions: dict[str, Callable[[], object]] = {
        "start-up": lambda: built.append(Trainer(team, model, torch.bfloat16, settings)),
        "fixed samples": lambda: PathTrial(built[0]).run(lambda share: workload.mixed_lengths(int(share * TOKENS))),
        "training": lambda: [built[0].update(batch) for _ in range(2)],
        "sync": offload,
        "save": lambda: checkpoints.save(built[0], 1),
        "resume": lambda: checkpoints.restore(built[0]),
        "export": lambda: export_model(team, built[0].weights(), model, scratch / "checkpoints/hf"),
    }
    workload.release_memory()
    before, host = psutil.Process().memory_info().rss, memory.host(1)
    for phase, action in actions.items():
        terms = memory.phases().get(phase, memory.trainer())
        on_gpu, on_host = peaks_of(action)
        sizes = {
            "gpu_estimate": sum(size for term, size in terms.items() if term not in ("bucket", "vLLM", "overhead")),
            "gpu": on_gpu,
            "host_estimate": sum(host.values()) - host["processes"],
            "host": on_host - before,
        }
        print(json.dumps({"phase": phase} | {f"{key}_gib": round(size / GIB, 2) for key, size in sizes.items()}))
    written = sum(path.stat().st_size for path in scratch.rglob("*"))
    print(json.dumps({"disk_estimate_gib": Disk.of(shape, settings, "bf16").kept / GIB, "disk_gib": written / GIB}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=workload.MODELS, default="30B-A3B-2-layers")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args().model, Path(folder))
