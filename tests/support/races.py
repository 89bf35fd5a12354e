"""Scenarios with `halving` for the scripted runner, whose held-out score is its `lr` and a hundredth of its seed."""

HELD_OUT = {"data": {"path": "data.jsonl"}, "trained-problems": "allow"}
SCORED = {"script": ["score"], "eval": HELD_OUT, "steps": 6}


def race(rates=(0.1, 0.2, 0.3, 0.4), seeds=(0,), **halving):
    return {"name": "race", "halving": {"at": [2, 4]} | halving, "search-space": [{"lr": [*rates], "seed": [*seeds]}]}


NEXT_STAGE = {"name": "next", "from": "race", "lr": 0.05, "steps": 1}
