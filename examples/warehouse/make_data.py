"""Writes train.jsonl and test.jsonl, which share no item."""

import itertools
import json
import random
import runpy
from pathlib import Path

# By path, since this folder is both a project of its own and examples/warehouse of a plain `rollcall init`.
figure = runpy.run_path(str(Path(__file__).with_name("tools.py")))["figure"]

MATERIALS = ["brass", "steel", "copper", "plastic", "rubber", "wooden", "glass", "iron"]
PARTS = ["bolt", "hinge", "valve", "spring", "washer", "hook", "pipe", "wheel", "clamp", "handle", "ring", "plate"]
QUESTIONS = {
    "stock": ["How many of the {} are in stock?", "How many units of the {} are left?"],
    "price": ["What does the {} cost?", "How expensive is the {}?"],
    "weight": ["What does the {} weigh?", "How heavy is the {}?"],
}
CALL = {"type": "function", "function": {"name": "stock", "arguments": {"item": "tin cup"}}}
WORKED_EXAMPLE = [
    {"role": "user", "content": "How many of the tin cup are in stock?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": str(figure("stock", "tin cup"))},
    {"role": "assistant", "content": f"The answer is {figure('stock', 'tin cup')}."},
]


def main() -> None:
    chance = random.Random(0)
    items = [" ".join(words) for words in itertools.product(MATERIALS, PARTS)]
    chance.shuffle(items)
    for name, its_items in {"test": items[:32], "train": items[32:]}.items():
        lines = []
        for item, (record, forms) in itertools.product(its_items, QUESTIONS.items()):
            question = {"role": "user", "content": chance.choice(forms).format(item)}
            lines.append(json.dumps({"prompt": [*WORKED_EXAMPLE, question], "answer": figure(record, item)}) + "\n")
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
