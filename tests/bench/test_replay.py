"""Replays through the real router, over stand-ins for vLLM."""

import json
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import save_file
from tests.support import replay_engine
from tests.support.benchmarks import refusals, run_here, specs, write_scenario
from tests.support.models import tiny_tokenizer

from rollcall.evidence.gates.judge import judge_gate
from rollcall_runner.bench.servers import gpus_of_servers
from rollcall_runner.bench.sessions import as_sessions
from rollcall_runner.runtime.errors import ChildDied, JobError
from rollcall_runner.tasks.data.dataset import load_problems
from rollcall_runner.tasks.data.sources import data_sources

ARMS = ["direct", "cache_aware", "consistent_hash"]
GATE = {"kind": "paired", "baseline": {"router": "direct"}, "candidate": {"router": ARMS[1:]}}


def write_replay(project, row, rows=(), gate=None, **entry):
    project.write("sessions.jsonl", "".join(json.dumps(each) + "\n" for each in rows))
    scenario = {"data": {"path": "sessions.jsonl"}, "reward": "exact", "search-space": [row]}
    write_scenario(project, "replay", json.dumps(scenario | ({"gate": gate} if gate else {})), **entry)


@pytest.fixture
def served(project, monkeypatch, tmp_path):
    tiny_tokenizer().save_pretrained(project.root / "model")
    project.write("model/config.json", '{"model_type": "llama"}')
    save_file({}, project.root / "model/model.safetensors")
    monkeypatch.setenv("ROLLCALL_VLLM_PYTHON", replay_engine.install(tmp_path))
    for name, value in {"RUST_LOG": "warn", "OMP_NUM_THREADS": "1"}.items():  # a job sets these for its children
        monkeypatch.setenv(name, value)
    before = psutil.Process().children()
    yield project
    assert set(psutil.Process().children()) <= set(before)


def records(folder):
    return [json.loads(line) for line in folder.requests.read_text().splitlines()]


@pytest.mark.slow
def test_three_arms_get_the_same_requests_and_are_judged_in_pairs(served):
    rows = [{"prompt": f"{n} + {n % 7}?", "answer": str(n + n % 7 + (n % 4 == 0))} for n in range(96)]
    write_replay(served, {"router": ARMS, "rows-per-session": 4, "conc": 4}, rows, GATE, model="./model")
    assert served.found() == []
    folders, summaries = zip(*map(run_here, specs(served)), strict=True)

    inputs = [[(record["prompt"], record["input_sha256"]) for record in records(folder)] for folder in folders]
    assert inputs[0] == inputs[1] == inputs[2] and len(set(inputs[0])) == 96
    for arm, folder, summary in zip(ARMS, folders, summaries, strict=True):
        assert (summary["failed_requests"], summary["mean_score"]) == (0, 0.75)
        its = records(folder)
        # The engines' own counters agree with the replies, so the warm-up is in neither.
        share = sum(record["cached_tokens"] for record in its) / sum(record["prompt_tokens"] for record in its)
        assert summary["engine_cache_hit_rate"] == pytest.approx(share) and share > 0
        assert not any(record["cached_tokens"] for record in its if record["prompt"].endswith("turn 0"))
        if arm != "cache_aware":
            placed = {(record["prompt"].split(",")[0], record["worker"]) for record in its}
            assert len(placed) == 24 and {worker for _, worker in placed} == {"engine-0", "engine-1"}
    assert ["router_cache_hit_rate" in summary for summary in summaries] == [False, True, False]
    assert 0 < summaries[1]["router_cache_hit_rate"] < 1

    report = judge_gate(GATE, [folder.root for folder in folders])
    assert [comparison.conditions[0].values["pairs"] for comparison in report.comparisons] == [96, 96]


@pytest.mark.slow
def test_a_failed_request_is_an_outcome_and_a_dead_engine_ends_the_job(served):
    rows = [{"prompt": prompt, "answer": "2"} for prompt in ("refuse", "cut", "1 + 1")]
    write_replay(served, {"engines": 1, "rows-per-session": 3}, rows, model="./model")
    folder, summary = run_here(*specs(served))
    outcomes = [record["error"] or record["score"] for record in records(folder)]
    assert outcomes == ["HTTP 400: refused", "the reply broke off (without a reason)", 1]
    assert summary["failed_requests"] == 2

    write_replay(served, {"engines": 1}, [{"prompt": "mute", "answer": "2"}], model="./model")
    with pytest.raises(JobError, match="no token was written"):
        run_here(*specs(served))

    write_replay(served, {"engines": 1}, [{"prompt": "crash", "answer": "2"}], model="./model")
    with pytest.raises((ChildDied, JobError), match=r"exit status 3|did not give its metrics"):
        run_here(*specs(served))


def test_each_recorded_reply_is_a_turn_and_only_answers_are_scored(project):
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    write_replay(project, {"rows-per-session": 2}, [{"prompt": chat, "answer": "A"}, {"prompt": chat, "answer": "B"}])
    (spec,) = specs(project)
    (source,) = data_sources(spec.settings)
    (session,) = as_sessions(load_problems(source, Path(spec.project_dir)), spec.replay)
    turns = [("".join(message["content"] for message in turn.messages), turn.answer) for turn in session]
    assert turns == [("su", None), ("suau", "A"), ("suauAu", None), ("suauAuau", "B")]


def test_each_repeat_has_the_arms_in_another_order(project):
    write_replay(project, {"router": ARMS, "repeat": [0, 1, 2]})
    order = [(job["settings"]["repeat"], ARMS.index(job["settings"]["router"])) for job in project.plan()]
    assert order == [(repeat, arm) for repeat, arms in enumerate([(0, 1, 2), (2, 1, 0), (1, 2, 0)]) for arm in arms]
    assert [job["settings"]["conc"] for job in project.plan("--set", "conc=[2,3]")[:2]] == [2, 3]


@pytest.mark.parametrize(
    ("row", "gpus"),
    [({"gpus": 1}, [[0], [0]]), ({"tp": 2}, [[0, 1], [2, 3]]), ({"engines": 4, "gpus": 2}, [[0], [1], [0], [1]])],
)
def test_engines_spread_over_the_job_s_gpus(project, row, gpus):
    write_replay(project, row, runner="node")
    (spec,) = specs(project)
    assert list(map(list, gpus_of_servers(spec, spec.settings["engines"]))) == gpus


@pytest.mark.parametrize(
    ("row", "gate", "rule"),
    [
        ({"engines": 3, "gpus": 2}, None, "topology"),
        ({"engines": 9}, None, "topology"),
        ({"router": ARMS[:2]}, GATE, "gate-arms"),
    ],
)
def test_check_finds_a_replay_that_cannot_work(project, row, gate, rule):
    write_replay(project, row, gate=gate, runner="node")
    assert project.found() == [(rule, "blocking", 11)]


def test_too_few_rows_are_refused_before_the_queue(project):
    write_replay(project, {"sessions": 2}, [{"prompt": "1 + 1", "answer": "2"}])
    (refusal,) = refusals(project)
    assert "need 2 rows, but sessions.jsonl has 1" in refusal


def test_a_pinned_revision_is_the_job_s(project):
    write_replay(project, {"model-revision": "a" * 40})
    assert specs(project)[0].model_revision == "a" * 40
