"""Times whole GRPO steps in Rollcall and then in TRL, on one GPU, with the same model, prompts and token counts.

    python -m benchmarks.whole_step gsm8k/train.jsonl

It needs vLLM, TRL and Liger (`pip install trl liger-kernel`). A random model hardly ever stops, so nearly every sample
has --response-tokens. The first two steps compile, and are left out.
"""

import argparse
import itertools
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from benchmarks.training import workload
from benchmarks.whole_step import in_rollcall
from benchmarks.whole_step.random_model import save_random_model
from benchmarks.whole_step.task import Step, Task

_WARM_UP_STEPS = 2
_PARTS = ("generation_s", "training_s", "weight_sync_s")


def summary(steps: list[Step]) -> dict[str, Any]:
    """Averages the steps after the warm-up. A step's time runs from the end of the one before."""
    kept = steps[_WARM_UP_STEPS:]
    seconds = [now.ended_at - before.ended_at for before, now in itertools.pairwise(steps[_WARM_UP_STEPS - 1 :])]
    names = ("prompt_tokens", "response_tokens", *_PARTS)
    means = {name: statistics.fmean(getattr(step, name) for step in kept) for name in names}
    step_s = statistics.fmean(seconds)
    return means | {
        "step_s": step_s,
        "each_step_s": [round(each, 3) for each in seconds],
        "share_outside_generation_and_training": 1 - (means["generation_s"] + means["training_s"]) / step_s,
        "response_tokens_per_s": means["response_tokens"] / step_s,
    }


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path, help="JSONL with `question` and `answer`")
    parser.add_argument("--model", default="Qwen3-0.6B", help=f"a folder, or the size of {', '.join(workload.MODELS)}")
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--response-tokens", type=int, default=512)
    parser.add_argument("--micro-batch-tokens", type=int, default=16_384)
    parser.add_argument("--engine-share", type=float, default=0.3, help="of the GPU's memory")
    parser.add_argument("--steps", type=int, default=5, help="after the warm-up")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting of Rollcall's")
    parser.add_argument("--trl", type=yaml.safe_load, default={}, metavar="YAML", help="arguments of GRPOConfig")
    parser.add_argument("--only", choices=("rollcall", "trl"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work there, and leave the logs")
    return parser.parse_args()


def compare(args: argparse.Namespace, folder: Path) -> None:
    """Runs each contender, and prints its line as soon as it is known."""
    on_gpu = torch.cuda.is_available()
    model = save_random_model(args.model, folder / "model") if args.model in workload.MODELS else Path(args.model)
    sizes = args.samples, args.response_tokens, args.micro_batch_tokens, _WARM_UP_STEPS + args.steps
    task = Task(folder, model.resolve(), args.prompts.resolve(), *sizes, on_gpu, args.engine_share)
    print(json.dumps(vars(args) | {"device": torch.cuda.get_device_name() if on_gpu else "cpu"}, default=str))
    if args.only != "trl":
        ours = summary(in_rollcall.train(task, args.set))
        print(json.dumps({"rollcall": ours}), flush=True)
    if args.only != "rollcall":
        from benchmarks.whole_step import in_trl  # last, since its vLLM keeps the GPU's memory until the exit

        steps, settings = in_trl.train(task, args.trl)
        theirs = summary(steps)
        print(json.dumps({"trl": theirs, "settings": settings}), flush=True)
    if not args.only:
        print(json.dumps({"speed_up": ours["response_tokens_per_s"] / theirs["response_tokens_per_s"]}))


if __name__ == "__main__":
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments, (arguments.keep or Path(scratch)).resolve())
