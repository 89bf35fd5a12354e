"""Times whole GRPO steps in Rollcall and then in TRL or in release 0.1, on one GPU, with the same model and prompts.

    python -m benchmarks.whole_step gsm8k/train.jsonl
    python -m benchmarks.whole_step gsm8k/train.jsonl --against release --long-tail \\
        --set max-staleness=4 --set importance-cap=2

It needs vLLM, and for TRL `pip install trl liger-kernel`. A random model hardly ever stops, so nearly every sample has
--response-tokens. The first two steps compile, and are left out. A second run with the same --keep starts warm.
"""

import argparse
import itertools
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

import torch
import yaml
from benchmarks.training import workload
from benchmarks.whole_step import in_rollcall
from benchmarks.whole_step.random_model import save_random_model
from benchmarks.whole_step.task import Step, Task
from transformers import AutoTokenizer

_WARM_UP_STEPS = 2
_TAIL = 8  # the longest reply over the mean
_KV_SHARE = 0.85  # of the engine's memory
_PARTS = ("generation_s", "training_s", "weight_sync_s")


def summary(steps: list[Step]) -> dict[str, Any]:
    """Averages the steps after the warm-up. A step's time runs from the end of the one before."""
    kept = steps[_WARM_UP_STEPS:]
    seconds = [now.ended_at - before.ended_at for before, now in itertools.pairwise(steps[_WARM_UP_STEPS - 1 :])]
    names = ("prompt_tokens", "response_tokens", *_PARTS)
    means = {name: statistics.fmean(getattr(step, name) for step in kept) for name in names}
    if shares := [step.idle_share for step in kept if step.idle_share is not None]:
        means["idle_share"] = statistics.fmean(shares)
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
    parser.add_argument(
        "--long-tail", action="store_true", help=f"geometric lengths of that mean, up to {_TAIL} times it"
    )
    parser.add_argument("--micro-batch-tokens", type=int, default=16_384)
    parser.add_argument("--engine-share", type=float, default=0.3, help="of the GPU's memory")
    parser.add_argument("--steps", type=int, default=5, help="after the warm-up")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting of Rollcall's")
    parser.add_argument("--against", choices=("trl", "release"), default="trl")
    parser.add_argument("--peer-steps", type=int, help="that one's; by default --steps")
    parser.add_argument("--release", type=Path, metavar="DIR", help="its source, which is unpacked there if need be")
    parser.add_argument("--set-release", action="append", default=[], metavar="NAME=VALUE", help="a setting of its")
    parser.add_argument("--together", action="store_true", help="start the release meanwhile; both must fit the GPU")
    parser.add_argument("--trl", type=yaml.safe_load, default={}, metavar="YAML", help="arguments of GRPOConfig")
    parser.add_argument("--only", choices=("rollcall", "trl", "release"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work there, and leave the logs")
    args = parser.parse_args()
    args.against = args.only if args.only in ("trl", "release") else args.against
    if args.long_tail and args.against == "trl" and args.only != "rollcall":
        parser.error("--long-tail needs --against release, or --only rollcall")
    if args.together and (args.against != "release" or args.only):
        parser.error("--together needs --against release, and no --only")
    return args


def _task(args: argparse.Namespace, folder: Path) -> Task:
    on_gpu, model = torch.cuda.is_available(), Path(args.model)
    if args.model in workload.MODELS and not ((model := folder / args.model) / "config.json").exists():
        save_random_model(args.model, model)
    longest, stop_ids = args.response_tokens, []
    if args.long_tail:
        vocabulary = json.loads((model / "config.json").read_bytes())["vocab_size"]
        last = min(vocabulary, len(AutoTokenizer.from_pretrained(model)))
        longest, stop_ids = _TAIL * longest, list(range(last - round(vocabulary / longest), last))
    memory = torch.cuda.get_device_properties(0).total_memory if on_gpu and args.together else 0
    sizes = args.samples, longest, args.micro_batch_tokens, _WARM_UP_STEPS + args.steps
    engine = args.engine_share, stop_ids, round(_KV_SHARE * args.engine_share * memory) or None
    return Task(folder, model.resolve(), args.prompts.resolve(), *sizes, on_gpu, *engine)


def _told(name: str, steps: list[Step], more: dict[str, Any]) -> dict[str, Any]:
    figures = summary(steps) | more
    print(json.dumps({name: figures}), flush=True)
    return figures


def compare(args: argparse.Namespace, folder: Path) -> None:
    """Runs each contender, and prints its line as soon as it is known."""
    task = _task(args, folder)
    print(json.dumps(vars(args) | {"device": torch.cuda.get_device_name() if task.on_gpu else "cpu"}, default=str))
    its_task = replace(task, steps=_WARM_UP_STEPS + (args.peer_steps or args.steps))
    runs_release = args.against == "release" and args.only != "rollcall"
    tree = in_rollcall.release_tree((args.release or folder / "release-code").resolve()) if runs_release else None
    with ThreadPoolExecutor() as threads, ExitStack() as cleanup:

        def started(task: Task, name: str, overrides: list[str], tree: Path | None = None) -> in_rollcall.Job:
            cleanup.callback((job := in_rollcall.Job(task, name, overrides, tree)).stop)
            return job

        release, turn = started(its_task, "release", args.set_release, tree) if args.together else None, Event()
        held = threads.submit(release.hold_until, turn) if release else None
        cleanup.callback(turn.set)
        if args.only in (None, "rollcall"):
            ours = _told("rollcall", *started(task, "rollcall", args.set).result())
        turn.set()
        if held:
            held.result()
        if runs_release:
            theirs = _told("release", *(release or started(its_task, "release", args.set_release, tree)).result())
    if args.against == "trl" and args.only != "rollcall":
        from benchmarks.whole_step import in_trl  # last, since its vLLM keeps the GPU's memory until the exit

        steps, settings = in_trl.train(its_task, args.trl)
        theirs = _told("trl", steps, {"settings": settings})
    if not args.only:
        ratios = {"speed_up": ours["response_tokens_per_s"] / theirs["response_tokens_per_s"]}
        print(json.dumps(ratios | ({"start_speed_up": theirs["start_s"] / ours["start_s"]} if runs_release else {})))


if __name__ == "__main__":
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments, (arguments.keep or Path(scratch)).resolve())
