"""Compares the fit estimate with the trainer's measured peak, on one GPU.

python -m benchmarks.training.memory [CASE ...]
"""

import argparse
import json
from typing import Any

import torch
from benchmarks.training import workload

from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape
from rollcall_runner.training.trainer import Trainer

CASES: list[tuple[str, int, dict[str, Any]]] = [
    ("Qwen3-0.6B", 16_384, {}),
    ("Qwen3-0.6B", 8192, {"logp": "native"}),
    ("Qwen3-0.6B", 16_384, {"recompute": True, "kl-coef": 0.01}),
    ("Qwen3-1.7B", 8192, {}),
    ("Qwen2.5-1.5B", 8192, {"grad-dtype": "bf16"}),
    ("30B-A3B-2-layers", 16_384, {}),
    ("30B-A3B-2-layers", 16_384, {"recompute": True, "grad-dtype": "bf16", "logp": "native"}),
    ("30B-A3B-2-layers", 4096, {"grad-dtype": "bf16", "optimizer": "cpu-adam"}),
    ("Qwen3.5-4-layers", 8192, {}),
    ("Qwen3-8B", 4096, {"lora": {"rank": 16}, "kl-coef": 0.01}),
    ("30B-A3B-2-layers", 16_384, {"lora": {"rank": 16}}),
]


def measure(name: str, tokens: int, changes: dict[str, Any]) -> dict[str, Any]:
    batch, folder = workload.mixed_lengths(tokens), workload.checkpoint(name)
    settings = workload.settings_for(batch, changes | {"gpus": 1, "rollout": {"engine": "embedded"}})
    workload.release_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer = Trainer(workload.team(), folder, torch.bfloat16, settings)
    for _ in range(2):
        trainer.update(batch)
    memory = Memory(ModelShape.of(workload.config_of(name)), settings, "bf16", torch.cuda.mem_get_info()[1])
    sizes = {
        "estimate": sum(size for term, size in memory.trainer().items() if term != "bucket"),  # there is no engine
        "measured": torch.cuda.max_memory_allocated() - before,
        "reserved": torch.cuda.max_memory_reserved() - before,
    }
    return {"model": name, "tokens": tokens, **changes} | {f"{k}_gib": round(v / GIB, 2) for k, v in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=int, metavar="CASE", help=f"0 to {len(CASES) - 1}; default: all")
    for number in parser.parse_args().cases or range(len(CASES)):
        print(json.dumps(measure(*CASES[number])), flush=True)


if __name__ == "__main__":
    main()
