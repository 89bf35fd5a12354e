"""Scores OlympiadBench for the Dr. GRPO recipe. One of its answers is prose, for which `math` would refuse the set."""

from math_verify import parse, verify


def boxed(completion: str, answer: list[str]) -> float:
    _, box, rest = completion.rpartition("\\boxed")
    offered = parse(box + rest) if box else []
    return float(any(verify(parse(each if "$" in each else f"${each}$"), offered) for each in answer))
