"""Writes the four files of data/. Each row's `split` says whether it is held out."""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path

Problem = tuple[str, int]  # a question and its answer
EASY_ROWS, HARD_ROWS = {"test": 32, "train": 160}, {"test": 64, "train": 384}
NAMES = ["Ada", "Ben", "Chen", "Dina", "Emil", "Farah", "Gus", "Hana"]
THINGS = ["apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "stickers"]


def plain_sum(chance: random.Random, a: int, b: int) -> Problem:
    return chance.choice([(f"What is {a} + {b}?", a + b), (f"What is {a + b} - {b}?", a)])


def story(chance: random.Random, a: int, b: int) -> Problem:
    (one, other), things = chance.sample(NAMES, 2), chance.choice(THINGS)
    question = f"How many {things} does {one} have"
    stories = [
        (f"{one} has {a} {things} and buys {b} more. {question} now?", a + b),
        (f"{one} has {a + b} {things} and gives {b} to {other}. {question} left?", a),
        (f"{other} has {a} {things}. {one} has {b} more than {other}. {question}?", a + b),
        (f"{other} has {a + b} {things}. {one} has {b} fewer than {other}. {question}?", a),
        (f"{one} and {other} have {a + b} {things} together. {other} has {b}. {question}?", a),
    ]
    return chance.choice(stories)


def number_theory(chance: random.Random) -> Problem:
    base, power, modulus = chance.randint(2, 60), chance.randint(100, 5000), chance.randint(101, 999)
    n, (p, q, r) = chance.randint(300, 5000), sorted(chance.sample([7, 9, 11, 13, 16, 17, 19, 23, 25, 29], 3))
    x = chance.randrange(1, p * q * r)
    problems = [
        (f"Find the remainder when ${base}^{{{power}}}$ is divided by ${modulus}$.", pow(base, power, modulus)),
        (
            f"Find the least positive integer that leaves the remainders ${x % p}$, ${x % q}$ and ${x % r}$ when it is "
            f"divided by ${p}$, ${q}$ and ${r}$.",
            x,
        ),
        (
            f"Find the sum of the integers from $1$ to ${n}$ that have no factor above $1$ in common with ${modulus}$.",
            sum(k for k in range(1, n + 1) if math.gcd(k, modulus) == 1),
        ),
    ]
    return chance.choice(problems)


def counting(chance: random.Random) -> Problem:
    dice, sides = chance.randint(4, 7), chance.randint(5, 12)
    total = chance.randint(2 * dice, dice * (sides + 1) // 2)  # a larger total would mirror a smaller one
    a, b, c = sorted(chance.sample([2, 3, 5, 7, 11, 13], 3))
    n, size, modulus = chance.randint(20, 120), chance.randint(3, 5), chance.randint(3, 7)
    problems = [
        (
            f"In how many ways can ${dice}$ distinguishable dice, each with the faces $1$ to ${sides}$, show a total "
            f"of ${total}$?",
            sum_counts([range(1, sides + 1)] * dice)[total],
        ),
        (
            f"How many triples of non-negative integers satisfy ${a}x + {b}y + {c}z = {n + 50}$?",
            sum_counts([range(0, n + 51, step) for step in (a, b, c)])[n + 50],
        ),
        (
            f"How many subsets of $\\{{1, \\dots, {n}\\}}$ have ${size}$ elements, whose sum is a multiple of "
            f"${modulus}$?",
            subsets(n, size, modulus),
        ),
    ]
    return chance.choice(problems)


def sum_counts(choices: list[range]) -> dict[int, int]:
    """Counts the ways to reach each sum with one value of each range."""
    ways = {0: 1}
    for values in choices:
        before, ways = ways, {}
        for (reached, count), value in itertools.product(before.items(), values):
            ways[reached + value] = ways.get(reached + value, 0) + count
    return ways


def subsets(n: int, size: int, modulus: int) -> int:
    ways = [[int(taken == rest == 0) for rest in range(modulus)] for taken in range(size + 1)]
    for value, taken, rest in itertools.product(range(1, n + 1), range(size, 0, -1), range(modulus)):
        ways[taken][rest] += ways[taken - 1][(rest - value) % modulus]
    return ways[size][0]


def distinct(make: Callable[[random.Random], Problem], chance: random.Random) -> Iterator[Problem]:
    seen = set()
    while True:
        if (problem := make(chance)) not in seen:
            seen.add(problem)
            yield problem


def main() -> None:
    chance = random.Random(0)
    # Each pair serves one problem of either file, so training has no held-out fact in other words or in another order.
    pairs = list(itertools.combinations(range(2, 31), 2))
    chance.shuffle(pairs)
    unused = (chance.sample(pair, 2) for pair in pairs)
    sources = {
        "sums": (EASY_ROWS, (plain_sum(chance, *pair) for pair in unused)),
        "stories": (EASY_ROWS, (story(chance, *pair) for pair in unused)),
        "number-theory": (HARD_ROWS, distinct(number_theory, chance)),
        "counting": (HARD_ROWS, distinct(counting, chance)),
    }
    for name, (rows, problems) in sources.items():
        with (Path(__file__).parent / "data" / f"{name}.jsonl").open("w") as file:
            for split, count in rows.items():
                for prompt, answer in itertools.islice(problems, count):
                    print(json.dumps({"split": split, "prompt": prompt, "answer": answer}), file=file)


if __name__ == "__main__":
    main()
