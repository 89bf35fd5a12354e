"""Writes train.jsonl and test.jsonl, which share no item, and guided.jsonl with some questions of both."""

import itertools
import json
import random
import runpy
from pathlib import Path
from typing import Any

# By path, since this folder is both a project of its own and examples/warehouse of a plain `rollcall init`.
figure = runpy.run_path(str(Path(__file__).with_name("tools.py")))["figure"]

MATERIALS = ["brass", "steel", "copper", "plastic", "rubber", "wooden", "glass", "iron"]
PARTS = ["bolt", "hinge", "valve", "spring", "washer", "hook", "pipe", "wheel", "clamp", "handle", "ring", "plate"]
QUESTIONS = {
    "stock": ["How many of the {} are in stock?", "How many units of the {} are left?"],
    "price": ["What does the {} cost?", "How expensive is the {}?"],
    "weight": ["What does the {} weigh?", "How heavy is the {}?"],
}
# Shown only `stock`, the smallest model learns to call that for every question. So these rows show it each tool.
GUIDED_ROWS = {"test": 24, "train": 72}
SHOWN = [("stock", "tin cup"), ("price", "oak box"), ("weight", "clay pot")]


def worked_example(record: str, item: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": record, "arguments": {"item": item}}}
    return [
        {"role": "user", "content": QUESTIONS[record][0].format(item)},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": str(figure(record, item))},
        {"role": "assistant", "content": f"The answer is {figure(record, item)}."},
    ]


def write(name: str, rows: list[dict[str, Any]]) -> None:
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def main() -> None:
    chance, shuffling = random.Random(0), random.Random(1)
    items = [" ".join(words) for words in itertools.product(MATERIALS, PARTS)]
    chance.shuffle(items)
    guided = []
    for split, its_items in {"test": items[:32], "train": items[32:]}.items():
        asked = [
            ({"role": "user", "content": chance.choice(forms).format(item)}, figure(record, item))
            for item, (record, forms) in itertools.product(its_items, QUESTIONS.items())
        ]
        write(split, [{"prompt": [*worked_example(*SHOWN[0]), each], "answer": answer} for each, answer in asked])
        for question, answer in asked[: GUIDED_ROWS[split]]:
            shown = [message for each in shuffling.sample(SHOWN, len(SHOWN)) for message in worked_example(*each)]
            guided.append({"split": split, "prompt": [*shown, question], "answer": answer})
    write("guided", guided)


if __name__ == "__main__":
    main()
