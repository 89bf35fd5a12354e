"""Damage to stored state that once stopped a command for all jobs, or ended it in a traceback."""

import functools
import json
import operator

import pytest
from tests.properties.target import opened

pytestmark = pytest.mark.slow
HUGE = 10**400
# The command, the end of the file's name, the path to a value in it, and what stands there.
QUEUE_STATE = [
    ("report", "ledger/00000001.json", ("jobs", 0, 0), "9" * 5000),
    ("status", "ledger/00000001.json", ("batches", 0, "name"), "a\0b"),
    ("submit", "ledger/00000001.json", ("jobs", 0, 4), None),
    ("report", "ledger/00000001.json", ("jobs", 0, 3), "x"),
    ("sweeps", "ledger/00000001.json", ("created",), 1e308),
    ("sweeps", "ledger/00000001.json", ("user",), [1]),
    ("usage", "batch.json", ("specs", 0, "gpus"), "x"),
    ("usage", "batch.json", ("specs", 0, "key"), []),
    ("clean", "batch.json", ("specs", 0, "provenance", "parent"), {"x": 1}),
    ("submit", "batch.json", ("specs", 0, "settings", "data"), 7),
    ("status", "halvings/00000001/00000001.json", ("standings", 0, "score"), None),
    ("status", "halvings/00000001.json", ("rule", "at"), ["x"]),
]
RUN_FOLDERS = [
    ("status", "attempt.json", ("reward",), HUGE),
    ("status", "metrics.jsonl", ("rollout/reward_mean",), HUGE),
]


def damaged(parser, command, ending, path, value):
    """Yields each file of that name, with the value in its last record."""
    for name, content in parser.seeds:
        if name.startswith(command) and name.endswith(ending):
            *lines, last = content.splitlines() if ending.endswith(".jsonl") else [content]
            record = json.loads(last)
            functools.reduce(operator.getitem, path[:-1], record)[path[-1]] = value
            yield name, b"".join(line + b"\n" for line in (*lines, json.dumps(record).encode()))


@pytest.mark.parametrize(("kind", "cases"), [("queue-state", QUEUE_STATE), ("run-folders", RUN_FOLDERS)])
def test_commands_answer_and_other_jobs_keep_their_results(tmp_path, subtests, kind, cases):
    with opened(kind, tmp_path) as parser:
        for case in cases:
            with subtests.test(str(case[:3])):
                inputs = [*damaged(parser, *case)]
                assert inputs
                for name, content in inputs:
                    parser.check(name, content)
