"""Measures how much of one LoRA update is left in bf16, for each way to apply it. It needs no GPU.

    python -m benchmarks.training.lora_rounding gsm8k/train.jsonl

The trainer makes one update towards a few answers. For each way, `share` projects the change of each linear layer's
output on the exact one, and is the mean over the layers. For the merges, `gain` is how much the answers' log-probs
rise, over their exact rise, and `gap` is their mean distance from the exact ones. Only the rounding in question is
made: the rest is computed in fp32.
"""

import argparse
import functools
import itertools
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from benchmarks.training import workload
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollcall.spec.settings import RlSettings
from rollcall_runner.models.adapter_files import factor_name, is_adapted
from rollcall_runner.models.dither import dither_keys, to_bf16
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer

RANK, ALPHA = 16, 32
Tensors = dict[str, Tensor]


def rounded(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().float()


def dithered(name: str, exact: Tensor) -> Tensor:
    bits = to_bf16(exact.numpy(), *dither_keys(name, range(exact.shape[0]), range(exact.shape[1])))
    return torch.from_numpy(bits).view(torch.bfloat16).float()


def logprobs(model: Any, weights: Tensors, batch: list[Sample]) -> Tensor:
    found = []
    for each in batch:
        ids = torch.tensor([each.prompt_ids + each.response_ids[:-1]])
        logits = torch.func.functional_call(model, weights, (ids,)).logits[0, len(each.prompt_ids) - 1 :]
        found.append(logits.log_softmax(-1)[range(len(logits)), each.response_ids])
    return torch.cat(found)


@torch.no_grad()
def measure(model: Any, updates: Tensors, batch: list[Sample]) -> dict[str, dict[str, float]]:
    exact = {name: model.get_parameter(name) + update for name, update in updates.items()}
    merges = {
        "merged to the nearest": {name: rounded(each) for name, each in exact.items()},
        "merged with dither": {name: dithered(name, each) for name, each in exact.items()},
    }
    shares = defaultdict(list)

    def compare(name: str, layer: Any, given: tuple[Tensor], output: Tensor) -> None:
        wanted = given[0] @ updates[name].T
        changes = {way: given[0] @ (weights[name] - layer.weight).T for way, weights in merges.items()}
        changes["added to the rounded output"] = rounded(rounded(output) + rounded(wanted)) - rounded(output)
        changes["added before the output is rounded"] = rounded(output + rounded(wanted)) - rounded(output)
        for way, change in changes.items():
            shares[way].append(float((change * wanted).sum() / wanted.square().sum()))

    layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in updates}
    hooks = [layer.register_forward_hook(functools.partial(compare, name)) for name, layer in layers.items()]
    before = logprobs(model, {}, batch)
    for hook in hooks:
        hook.remove()
    figures, wanted = (
        {way: {"share": statistics.fmean(its)} for way, its in shares.items()},
        logprobs(model, exact, batch),
    )
    for way, weights in merges.items():
        after = logprobs(model, weights, batch)
        gain, gap = (after - before).sum() / (wanted - before).sum(), (after - wanted).abs().mean()
        figures[way] |= {"gain": float(gain), "gap": float(gap)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path, help="JSONL with `question` and `answer`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense one, stored in bf16")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-6, 1e-5, 1e-4])
    args = parser.parse_args()
    folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    encode, batch = AutoTokenizer.from_pretrained(folder).encode, []
    for row in map(json.loads, itertools.islice(args.problems.read_text().splitlines(), args.samples)):
        answer = encode(row["answer"])
        batch.append(Sample.of_reply(encode(row["question"] + "\n"), answer, [0.0] * len(answer), 1.0))

    # Adam's first step is proportional to the rate, and changes only B.
    settings = {"lora": {"rank": RANK, "alpha": ALPHA}, "lr": 1.0, "global-batch-size": len(batch)}
    trainer = Trainer(workload.team(), folder, torch.float32, RlSettings(settings))
    trainer.update(batch)
    factors = {name: each.cpu() for name, each in trainer.adapters()}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    names = [name for name, _ in model.named_parameters() if is_adapted(name)]
    for lr in args.lr:
        updates = {n: lr * ALPHA / RANK * factors[factor_name(n, "B")] @ factors[factor_name(n, "A")] for n in names}
        print(json.dumps({"lr": lr} | measure(model, updates, batch)), flush=True)


if __name__ == "__main__":
    main()
