"""The examples' data is what their scripts write, has the right answers, and keeps its held-out rows from training."""

import itertools
import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from tests.support.manual import REPO

EXAMPLES = REPO / "examples"


def rows(path, split=None):
    every = map(json.loads, (EXAMPLES / path).read_text().splitlines())
    return [row for row in every if split in (None, row.get("split"))]


def numbers(row):
    return [int(each) for each in re.findall(r"\d+", row["prompt"])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scripts"), [("math", ["make_data"]), ("code", ["make_data"]), ("warehouse", ["make_data", "orders"])]
)
def test_the_scripts_write_the_data_that_is_shipped(tmp_path, name, scripts):
    copy = shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=shutil.ignore_patterns("*.jsonl"))
    for script in scripts:
        subprocess.run([sys.executable, f"{script}.py"], cwd=copy, check=True)
    written, shipped = ({p.name: p.read_bytes() for p in top.rglob("*.jsonl")} for top in (copy, EXAMPLES / name))
    assert written == shipped


def test_no_sum_or_story_repeats_a_fact_in_any_form():
    facts = [
        tuple(sorted([*numbers(row), row["answer"]]))
        for n in ("sums", "stories")
        for row in rows(f"math/data/{n}.jsonl")
    ]
    assert len(set(facts)) == len(facts) and all(a + b == c for a, b, c in facts)


def test_no_harder_problem_or_order_comes_twice():
    for path in ("math/data/number-theory.jsonl", "math/data/counting.jsonl", "warehouse/orders.jsonl"):
        train, test = ({tuple(numbers(row)) for row in rows(path, split)} for split in ("train", "test"))
        assert len(test) == 64 and not train & test


def test_no_held_out_look_up_asks_for_an_item_of_training():
    def items(*its_rows):
        return {re.search(r"the (\w+ \w+)", row["prompt"][-1]["content"])[1] for row in its_rows}

    train, test = (items(*rows(f"warehouse/{s}.jsonl"), *rows("warehouse/guided.jsonl", s)) for s in ("train", "test"))
    assert (len(train), len(test), train & test) == (64, 32, set())


def test_the_counts_agree_with_enumeration():
    made = runpy.run_path(str(EXAMPLES / "math/make_data.py"))
    throws = [sum(faces) for faces in itertools.product(range(1, 7), repeat=4)]
    assert made["sum_counts"]([range(1, 7)] * 4) == {total: throws.count(total) for total in throws}
    assert made["subsets"](20, 4, 6) == sum(sum(each) % 6 == 0 for each in itertools.combinations(range(1, 21), 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["filters", "pipelines"])
def test_only_its_own_solution_passes_a_held_out_rows_tests(name):
    def passes(solution, tests):
        try:
            exec(tests, dict(solution))
        except (AssertionError, TypeError, AttributeError):  # code for words fails on numbers
            return False
        return True

    every, solutions = rows(f"code/data/{name}.jsonl"), []
    for row in every:
        exec(row["solution"], names := {})
        solutions.append(names)
    for row in rows(f"code/data/{name}.jsonl", "test"):
        tests = compile("\n".join(row["tests"]), "tests", "exec")
        assert [other for other, its in zip(every, solutions, strict=True) if passes(its, tests)] == [row]


def test_the_shaped_reward_pays_most_for_one_right_call_and_its_answer():
    shaped = runpy.run_path(str(EXAMPLES / "warehouse/rewards.py"))["shaped"]

    def score(reply, *results):
        return shaped(reply, 940, turns=[{"role": "tool", "content": each} for each in results])["score"]

    assert [score("It is 12.", "Error: no tool"), score("It is 466.", "466"), score("No.", "940")] == [0, 0, 0.5]
    assert [score("940 or 466", "940", "466"), score("It is 940.", "940")] == [0, 1]
