"""Whatever a field of a run's files is turned into, the commands answer, or say which file is damaged."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tests.support.runs import KERNEL_GATE, PROVENANCE, fixed_samples, kernel_pair, requests, write_lines

from rollcall.evidence.gates import judge_gate
from rollcall.evidence.report import page

VALUES = [None, True, -1, 0, 1e308, 10**400, float("nan"), "text", "", [], [1], {}, {"a": 1}]
SAMPLE = {"step": 0, "prompt_index": 0, "messages": [{"content": "q"}], "answer": "a", "completion": "c", "reward": 1}


def places(value, path=()):
    yield path
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from places(item, (*path, key))


def replaced(value, path, new):
    return value | {path[0]: replaced(value[path[0]], path[1:], new)} if path else new


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    files = {"fixed-samples.json": fixed_samples(), "samples/step-000000.jsonl": [SAMPLE]}
    files |= {"serving.jsonl": [{"concurrency": 1, "output_tokens_per_s": 9.0, "user_tokens_per_s": 9.0}]}
    provenance = PROVENANCE | {"gate": KERNEL_GATE}
    folders = kernel_pair(tmp_path_factory.mktemp("runs"), files=files, provenance=provenance)
    for folder in folders:
        write_lines(folder / "requests.jsonl", requests(np.random.default_rng(0), prompts=3, repeats=1))
    return folders


def first_record(path):
    text = path.read_text()
    return json.loads(text.partition("\n")[0] if path.suffix == ".jsonl" else text)


def survives(project, runs, path, place, value):
    before = path.read_text()
    rest = before.partition("\n")[2] if path.suffix == ".jsonl" else ""
    path.write_text(f"{json.dumps(replaced(first_record(path), place, value))}\n{rest}")
    try:
        json.dumps(judge_gate(KERNEL_GATE, runs).to_json(), allow_nan=False)
        assert project.run("compare", *map(str, runs)).status in (0, 1)
        assert project.run("verify", str(runs[1])).status == 1
        assert len(json.loads(project.run("report", "--json", *map(str, runs)).out)["jobs"]) == 2
    finally:
        path.write_text(before)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_damage_ends_in_a_traceback(project, runs, monkeypatch, data):
    monkeypatch.setattr(page, "draw_charts", lambda content: [])  # they would take a second each time
    path = data.draw(st.sampled_from(sorted(runs[1].rglob("*.json*"))))
    place = data.draw(st.sampled_from(list(places(first_record(path)))))
    survives(project, runs, path, place, data.draw(st.sampled_from(VALUES)))
