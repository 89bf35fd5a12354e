"""Measures models' divergence from a teacher on held-out prompts, with transformers alone.

    python -m benchmarks.distillation TEACHER PROMPTS.jsonl MODEL [MODEL ...]

Each model writes a reply to each prompt. The figure is the exact KL(model || teacher) in nats, averaged over each
reply's tokens and then over the prompts, with its standard error.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE).to(DEVICE)


@torch.no_grad()
def divergences(name: str, teacher: Any, prompts: list[str], tokens: int) -> list[float]:
    model, tokenizer = load(name), AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    ).to(DEVICE)
    torch.manual_seed(0)
    whole = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    written = model.generate(**inputs, **whole, max_new_tokens=tokens, eos_token_id=tokenizer.eos_token_id)
    found, width = [], inputs["input_ids"].shape[1]
    for row, length in zip(written, inputs["attention_mask"].sum(1).tolist(), strict=True):
        reply = row[width:].tolist()
        count = reply.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in reply else len(reply)
        ids = row[None, width - length : width + count - 1]
        ours, theirs = (each(ids).logits[0, length - 1 :].float().log_softmax(-1) for each in (model, teacher))
        found.append(float((ours.exp() * (ours - theirs[:, : ours.shape[1]])).sum(-1).mean()))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teacher")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompt-key", default="question")
    parser.add_argument("--count", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    with arguments.prompts.open(encoding="utf-8") as lines:
        prompts = [json.loads(line)[arguments.prompt_key] for line in itertools.islice(lines, arguments.count)]
    teacher = load(arguments.teacher)
    for name in arguments.models:
        found = divergences(name, teacher, prompts, arguments.tokens)
        print(f"{statistics.fmean(found):.4f} ± {statistics.stdev(found) / len(found) ** 0.5:.4f}  {name}")


if __name__ == "__main__":
    main()
