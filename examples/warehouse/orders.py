"""Adds orders to the warehouse's tools. A question about one takes several rounds of calls, and some arithmetic.

Run this file to write orders.jsonl, in which no order is asked about twice.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

from tools import price, stock, weight

ROWS = {"test": 64, "train": 384}
METALS, PARTS = ["brass", "steel", "zinc", "nickel"], ["nut", "rod", "gear", "pin", "chain", "rivet", "nail", "latch"]
ITEMS = [" ".join(words) for words in itertools.product(METALS, PARTS)]


def order(number: int) -> list[dict[str, Any]]:
    """Lists the lines of an order, each with its item and the units that were ordered.

    Args:
        number: The order's number.
    """
    chance = random.Random(int(number))
    items = chance.sample(ITEMS, chance.randint(2, 5))
    return [{"item": item, "units": 10 * chance.randint(10, 99)} for item in items]


def substitute(item: str) -> str:
    """Names the item that may be shipped in place of this one.

    Args:
        item: Its name.
    """
    metal, part = item.lower().split()
    return f"{METALS[METALS.index(metal) - 1]} {part}"


TOOLS = [order, substitute, stock, price, weight]


def questions(number: int) -> dict[str, int]:
    """Returns each question about an order with its answer."""
    units = {line["item"]: line["units"] for line in order(number)}
    shipped = {item: min(count, stock(item)) for item, count in units.items()}
    replaced = {item: substitute(item) if shipped[item] < count else item for item, count in units.items()}
    return {
        f"What does order {number} cost, in cents?": sum(count * price(item) for item, count in units.items()),
        f"How many units of order {number} can we ship from stock now?": sum(shipped.values()),
        f"We ship as much of order {number} as is in stock. How many grams does that weigh?": sum(
            count * weight(item) for item, count in shipped.items()
        ),
        f"In order {number}, each line that the stock cannot fill is replaced by as many units of its item's "
        "substitute, whatever the stock of that. What does the order then cost, in cents?": sum(
            count * price(replaced[item]) for item, count in units.items()
        ),
    }


def main() -> None:
    chance = random.Random(0)
    splits = [split for split, count in ROWS.items() for _ in range(count)]
    with Path(__file__).with_name("orders.jsonl").open("w") as file:
        for split, number in zip(splits, chance.sample(range(1000, 10_000), len(splits)), strict=True):
            prompt, answer = chance.choice(list(questions(number).items()))
            print(json.dumps({"split": split, "prompt": prompt, "answer": answer}), file=file)


if __name__ == "__main__":
    main()
