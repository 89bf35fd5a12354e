"""Writes the two files of data/. Each row's `split` says whether it is held out, and its `solution` made its tests."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PIPELINES = {"test": 48, "train": 192}
WORDS = "a be do ant bed cat sea tin arts bean cone data node seed actor dance stone tiger banana second".split()  # noqa: SIM905
# For each argument: the conditions, each with the values of its `k`; and what is made of the items that meet one.
CONDITIONS: dict[str, list[tuple[str, str, Any]]] = {
    "numbers": [
        ("are even", "x % 2 == 0", [0]),
        ("are odd", "x % 2 == 1", [0]),
        ("are greater than {k}", "x > {k}", range(1, 7)),
        ("are less than {k}", "x < {k}", range(1, 7)),
        ("are divisible by {k}", "x % {k} == 0", range(3, 8)),
        ("are not divisible by {k}", "x % {k} != 0", range(3, 8)),
        ("are not equal to {k}", "x != {k}", range(1, 7)),
    ],
    "words": [
        ("are longer than {k} letters", "len(x) > {k}", range(2, 6)),
        ("are shorter than {k} letters", "len(x) < {k}", range(3, 7)),
        ("start with {k!r}", "x.startswith({k!r})", "abcds"),
        ("end with {k!r}", "x.endswith({k!r})", "aden"),
        ("contain {k!r}", "{k!r} in x", "aenot"),
    ],
}
RESULTS = {
    "numbers": [
        ("a list of the numbers", "[x {loop}]"),
        ("a sorted list of the numbers", "sorted(x {loop})"),
        ("the sum of the numbers", "sum(x {loop})"),
        ("the count of the numbers", "sum(1 {loop})"),
        ("the sum of the squares of the numbers", "sum(x * x {loop})"),
    ],
    "words": [
        ("a list of the words", "[x {loop}]"),
        ("a sorted list of the words", "sorted(x {loop})"),
        ("the count of the words", "sum(1 {loop})"),
        ("the total length of the words", "sum(len(x) {loop})"),
    ],
}
STEPS = [
    ("Remove each item whose position is a multiple of {k}.", "[x for i, x in enumerate(xs, 1) if i % {k}]"),
    ("Negate each item whose position is a multiple of {k}.", "[x if i % {k} else -x for i, x in enumerate(xs, 1)]"),
    ("Subtract from each item {k} times its position.", "[x - {k} * i for i, x in enumerate(xs, 1)]"),
    ("Divide each item by {k}, rounding towards zero.", "[int(x / {k}) for x in xs]"),
    ("Round each item up to a multiple of {k}.", "[x + -x % {k} for x in xs]"),
    ("Rotate the list to the right {k} times.", "[xs[(i - {k}) % len(xs)] for i in range(len(xs))]"),
    (
        "Reverse each block of {k} items, and a shorter last one too.",
        "[x for i in range(0, len(xs), {k}) for x in xs[i : i + {k}][::-1]]",
    ),
    (
        "Add to each item the old values of up to {k} items before it.",
        "[sum(xs[max(0, i - {k}) : i + 1]) for i in range(len(xs))]",
    ),
    ("Sort by the remainder modulo {k}, and larger items first in a tie.", "sorted(xs, key=lambda x: (x % {k}, -x))"),
    ("Sort by falling distance from {k}; ties keep their order.", "sorted(xs, key=lambda x: -abs(x - {k}))"),
    ("Of equal items, keep only the last.", "[x for i, x in enumerate(xs) if x not in xs[i + 1 :]]"),
    (
        "Remove each item that is larger than both of its neighbours; the ends stay.",
        "[x for i, x in enumerate(xs) if not (0 < i < len(xs) - 1 and xs[i - 1] < x > xs[i + 1])]",
    ),
    ("Reverse the digits of each item, keeping its sign.", "[int(str(abs(x))[::-1]) * (-1) ** (x < 0) for x in xs]"),
    (
        "Replace each item by how many later items are smaller.",
        "[sum(y < x for y in xs[i:]) for i, x in enumerate(xs)]",
    ),
]


def outputs(solution: str, inputs: list[Any]) -> list[Any]:
    names: dict[str, Any] = {}
    exec(solution, names)
    return [names["solve"](each) for each in inputs]


def row(split: str, prompt: str, solution: str, inputs: list[Any]) -> dict[str, Any]:
    pairs = zip(inputs, outputs(solution, inputs), strict=True)
    tests = [f"assert solve({given!r}) == {wanted!r}" for given, wanted in pairs]
    return {"split": split, "prompt": prompt, "tests": tests, "solution": solution}


def filters(chance: random.Random) -> Iterator[dict[str, Any]]:
    """Holds out one result for each condition, with all values of its `k`. Training has both, but never together."""
    for name, items in {"numbers": list(range(-3, 15)), "words": WORDS}.items():
        for (c, (condition, test, values)), (r, (result, code)) in itertools.product(
            enumerate(CONDITIONS[name]), enumerate(RESULTS[name])
        ):
            for k in values:
                prompt = f"Write a Python function `solve({name})` that returns {result} that {condition.format(k=k)}."
                loop = f"for x in {name} if {test.format(k=k)}"
                solution = f"def solve({name}):\n    return {code.format(loop=loop)}"
                # The first input has every item, so a condition that is wrong for any of them fails.
                inputs = [chance.sample(items, len(items)), *(chance.choices(items, k=size) for size in (16, 12, 8, 0))]
                yield row("test" if r == c % len(RESULTS[name]) else "train", prompt, solution, inputs)


def pipelines(chance: random.Random) -> Iterator[dict[str, Any]]:
    """No two have the same set of steps, and a program that leaves out any one step fails a test."""
    seen = set()
    for split, count in PIPELINES.items():
        while count:
            kinds = chance.sample(STEPS, chance.randint(4, 8))
            steps = [(text.format(k=k), code.format(k=k)) for text, code in kinds for k in [chance.randint(2, 5)]]
            inputs = [[chance.randint(-15, 25) for _ in range(length)] for length in (13, 11, 7, 2, 0)]
            right = outputs(program(steps), inputs)
            shorter = (program(steps[:i] + steps[i + 1 :]) for i in range(len(steps)))
            if frozenset(kinds) in seen or any(outputs(each, inputs) == right for each in shorter):
                continue
            seen.add(frozenset(kinds))
            count -= 1
            task = (
                "Write a Python function `solve(xs)` that applies these steps in turn to a list of integers, which may "
                "be empty, and returns the result. Positions count from 1."
            )
            numbered = (f"{number}. {text}" for number, (text, _) in enumerate(steps, 1))
            yield row(split, "\n".join([task, *numbered]), program(steps), inputs)


def program(steps: list[tuple[str, str]]) -> str:
    return "\n    ".join(["def solve(xs):", *(f"xs = {code}" for _, code in steps), "return xs"])


def main() -> None:
    chance = random.Random(0)
    for name, source in {"filters": filters, "pipelines": pipelines}.items():
        rows = list(source(chance))
        chance.shuffle(rows)  # so that `eval.max-prompts` takes all kinds
        (Path(__file__).parent / "data" / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
