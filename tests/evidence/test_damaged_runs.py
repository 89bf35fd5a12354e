"""Whatever a field of a run's files is turned into, the commands answer, or say which file is damaged."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tests.support.runs import (
    KERNEL_GATE,
    PROVENANCE,
    fixed_samples,
    kernel_pair,
    requests,
    step_rows,
    write_lines,
    write_run,
)
from tests.support.sweeps import SweepProject

from rollcall.evidence.gates.judge import judge_gate
from rollcall.evidence.report import page
from rollcall.evidence.report.jobs import Job, load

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
    files |= {f"samples/eval-{done:06}.jsonl": [SAMPLE] for done in (0, 24)}
    files |= {"serving.jsonl": [{"concurrency": 1, "output_tokens_per_s": 9.0, "user_tokens_per_s": 9.0}]}
    provenance = PROVENANCE | {"gate": KERNEL_GATE}
    folders = kernel_pair(tmp_path_factory.mktemp("runs"), files=files, provenance=provenance)
    for folder in folders:
        write_lines(folder / "requests.jsonl", requests(np.random.default_rng(0), prompts=3, repeats=1))
    return folders


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda rows: rows[1:], "metrics.jsonl:1: step 2 stands where step 1 belongs"),
        (lambda rows: rows[:5] + rows[3:], "metrics.jsonl:6: step 4 stands where step 6 belongs"),
        (lambda rows: [*rows[:3], rows[4], rows[3], *rows[5:]], "metrics.jsonl:4: step 5 stands where step 4 belongs"),
        (lambda rows: rows[:-2], "it has 6 steps, and the job ran 8"),
        (lambda rows: [], "it has 0 steps, and the job ran 8"),
    ],
)
def test_steps_that_were_astray_when_the_job_ended_give_no_figures(tmp_path, damage, words):
    jobs = [
        Job("", write_run(tmp_path / name, {"steps": 8}, rows))
        for name, rows in (("a", damage(step_rows(8))), ("b", step_rows(8)))
    ]
    load(jobs)
    assert [(job.state, job.figures.get("steps")) for job in jobs] == [("unreadable", None), ("succeeded", 8)]
    assert words in jobs[0].note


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


@pytest.mark.slow
def test_the_advice_on_a_damaged_file_runs_only_its_job_again(tmp_path):
    def reported():
        return {job["id"]: job for job in json.loads(project.rollcall("report", "--json", "*"))["jobs"]}

    project = SweepProject(tmp_path / "project").configure(jobs=2)
    project.rollcall("run")
    damaged, sound = (whole := reported())
    for name in ("metrics.jsonl", "result.json"):
        path = project.runs / damaged / name
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        jobs = reported()
        assert (jobs[damaged]["state"], jobs[damaged]["steps"], jobs[sound]) == ("unreadable", None, whole[sound])
        assert "move the job's folder away" in jobs[damaged]["note"]
        path.parent.rename(tmp_path / name)
        project.rollcall("retry", "--wait", damaged)
        assert [(job["state"], job["steps"]) for job in reported().values()] == [("succeeded", 3)] * 2
    assert len(project.starts(sound)) == 1
