"""Times whole GRPO steps in Rollcall and then in verl, TRL or release 0.1, on one GPU, with the same model and prompts.

    python -m benchmarks.whole_step gsm8k/train.jsonl --against verl trl
    python -m benchmarks.whole_step gsm8k/train.jsonl --against verl --long-tail \\
        --set max-staleness=4 --set importance-cap=2
    python -m benchmarks.whole_step gsm8k/train.jsonl --against release verl trl --together --engine-share 0.145 \\
        --peer-steps release=10 verl=4 trl=2 --warm-up trl=1

It needs vLLM, liger-kernel, and trl or verl 0.9.1. With `max-staleness`, verl runs asynchronously too. A random model
hardly ever stops, so nearly every sample has --response-tokens. The first two steps compile, and are left out. A second
run with the same --keep starts warm. A contender that fails gets a line with its error, and the others go on.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import signal
import statistics
import sys
import tempfile
from collections import ChainMap
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from benchmarks.training import workload
from benchmarks.whole_step import in_rollcall, in_trl, in_verl
from benchmarks.whole_step.limits import CARDS, Card, shares_of_limit
from benchmarks.whole_step.random_model import save_random_model
from benchmarks.whole_step.task import Step, Task
from benchmarks.whole_step.turns import Contender, take_turns
from transformers import AutoTokenizer

from rollcall.fit.model_shape import ModelShape

OURS = "rollcall"
_WARM_UP_STEPS = 2
_TAIL = 8  # the longest reply over the mean
_KV_SHARE = 0.85  # of the engine's memory
_PEERS = ("release", "verl", "trl")  # Those that wait with the most memory go first.
_PARTS = ("generation_s", "training_s", "weight_sync_s")


def summary(steps: list[Step], warm_up: int) -> dict[str, Any]:
    """Averages the steps after the warm-up. A step's time runs from the end of the one before."""
    kept = steps[warm_up:]
    seconds = [now.ended_at - before.ended_at for before, now in itertools.pairwise(steps[warm_up - 1 :])]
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


def _counts(text: str) -> dict[str, int]:
    """Reads `verl=4`, or a bare number for all peers."""
    name, _, count = text.rpartition("=")
    if name not in ("", OURS, *_PEERS) or not count.isdecimal() or not int(count):
        raise argparse.ArgumentTypeError(f"{text} is neither a count above 0, nor a contender's name, `=` and one")
    return dict.fromkeys([name] if name else _PEERS, int(count))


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
    parser.add_argument("--against", nargs="+", choices=_PEERS, default=["trl"])
    by_name: dict[str, Any] = {"nargs": "+", "type": _counts, "default": [], "metavar": "[NAME=]N"}
    parser.add_argument("--peer-steps", **by_name, help="theirs; by default --steps")
    parser.add_argument("--warm-up", **by_name, help=f"steps that are left out; by default {_WARM_UP_STEPS}")
    parser.add_argument("--patience", type=float, default=Task.patience_s, help="seconds for a start, or for all steps")
    parser.add_argument("--release", type=Path, metavar="DIR", help="its source, which is unpacked there if need be")
    parser.add_argument("--set-release", action="append", default=[], metavar="NAME=VALUE", help="a setting of its")
    parser.add_argument("--together", action="store_true", help="start all at once; all must fit the GPU")
    parser.add_argument("--trl", type=yaml.safe_load, default={}, metavar="YAML", help="arguments of GRPOConfig")
    parser.add_argument("--verl", action="append", default=[], metavar="NAME=VALUE", help="an override of verl's")
    parser.add_argument("--card", nargs=2, type=float, metavar=("TFLOPS", "TB_S"), help="if no H100 SXM or H200")
    parser.add_argument("--only", choices=(OURS, *_PEERS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work there, and leave the logs")
    args = parser.parse_args()
    args.contenders = [args.only] if args.only else [OURS, *(name for name in _PEERS if name in args.against)]
    peer_steps, warm_up = (dict(ChainMap(*reversed(given))) for given in (args.peer_steps, args.warm_up))
    args.peer_steps, args.warm_up = peer_steps, dict.fromkeys(args.contenders, _WARM_UP_STEPS) | warm_up
    args.staleness = int(dict(each.partition("=")[::2] for each in args.set).get("max-staleness", 0))
    if args.together and OURS in args.contenders:
        # Rollcall waits for the others in its second step, and its engine meanwhile finishes all work in hand.
        args.warm_up[OURS] = max(args.warm_up[OURS], 2 + args.staleness)
    for name in {"verl", "trl"}.intersection(args.contenders):
        if not importlib.util.find_spec(name):
            parser.error(f"{name} is not installed. Install it, or choose another peer with --against")
    if "verl" in args.contenders and not torch.cuda.is_available():
        parser.error("verl needs a GPU")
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
    files = folder, model.resolve(), args.prompts.resolve()
    return Task(*files, *sizes, on_gpu, *engine, args.staleness, args.patience)


def _starts(args: argparse.Namespace, task: Task) -> dict[str, Callable[[], Contender]]:
    def start(name: str) -> Contender:
        its = replace(task, steps=args.warm_up[name] + args.peer_steps.get(name, args.steps))
        if name == "verl":
            return in_verl.Job(its, args.verl)
        if name == "trl":
            return in_trl.Job(its, args.trl)
        if name == "release":
            tree = in_rollcall.release_tree((args.release or task.folder / "release-code").resolve())
            return in_rollcall.Job(its, name, args.set_release, tree)
        return in_rollcall.Job(its, name, args.set)

    return {name: functools.partial(start, name) for name in args.contenders}


def compare(args: argparse.Namespace, folder: Path) -> bool:
    """Runs each contender, prints its line as soon as it is known, and says whether all gave figures."""
    task = _task(args, folder)
    device = torch.cuda.get_device_name() if task.on_gpu else "cpu"
    print(json.dumps(vars(args) | {"device": device}, default=str), flush=True)
    card = Card(*args.card) if args.card else CARDS.get(device)
    shape = ModelShape.of(json.loads((task.model / "config.json").read_bytes()))
    found: dict[str, dict[str, Any]] = {}

    def tell(name: str, steps: list[Step], more: dict[str, Any]) -> None:
        figures = summary(steps, args.warm_up[name])
        if card:
            is_on_policy = not task.staleness or name in ("trl", "release")
            lengths = [step.lengths for step in steps[args.warm_up[name] :]]
            figures |= shares_of_limit(card, shape, lengths, figures, is_on_policy)
        found[name] = figures | more
        print(json.dumps({name: found[name]}), flush=True)
        if name != OURS and (ours := found.get(OURS)):
            speed_up = ours["response_tokens_per_s"] / figures["response_tokens_per_s"]
            ratios = {"speed_up": speed_up, "start_speed_up": more["start_s"] / ours["start_s"]}
            print(json.dumps({"against": name} | ratios), flush=True)

    starts = _starts(args, task)
    for group in [starts] if args.together else [{name: start} for name, start in starts.items()]:
        with closing(take_turns(group)) as outcomes:
            for name, outcome in outcomes:
                if isinstance(outcome, Exception):
                    print(json.dumps({name: {"error": f"{type(outcome).__name__}: {outcome}"}}), flush=True)
                else:
                    tell(name, *outcome)
    return found.keys() == starts.keys()


if __name__ == "__main__":
    arguments = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The contenders are then ended too.
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not compare(arguments, (arguments.keep or Path(scratch)).resolve()))
