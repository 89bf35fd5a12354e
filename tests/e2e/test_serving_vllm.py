"""Benchmarks through `rollcall run`, against real vLLM servers: on the card where there is one, else the CPU build."""

import json

import pytest
from tests.e2e.test_training_vllm import ON_GPU, PYTHON, name_the_cpu_build_vllm
from tests.support.benchmarks import write_scenario
from tests.support.listeners import nobody_gets_in
from tests.support.models import tiny_model
from tests.support.project import project  # noqa: F401

from rollcall.spec import JobResult, RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1800)]
SERVER = {"enforce-eager": True, "gpu-memory-utilization": 0.1}
if ON_GPU:
    SERVER["extra-args"] = ["--kv-cache-memory-bytes", "1G"]


@pytest.fixture
def run(project, tmp_path, monkeypatch):  # noqa: F811
    tiny_model(project.root / "model")
    project.write(
        "configs/runners.yaml", f"runners: {{here: {{executor: local, launcher: none, gpus-per-node: {ON_GPU:d}}}}}"
    )
    monkeypatch.setenv("ROLLCALL_VLLM_PYTHON", str(PYTHON))
    if not ON_GPU:
        for name, value in (name_the_cpu_build_vllm(tmp_path / "alias") | {"TORCH_COMPILE_DISABLE": "1"}).items():
            monkeypatch.setenv(name, value)

    def run(kind, scenario):
        write_scenario(project, kind, json.dumps(scenario | {"server": SERVER}), runner="here", model="./model")
        with nobody_gets_in(project.root):
            outcome = project.run("run", "--yes", "--offline", "tiny-*")
        folders = [RunFolder(spec.parent) for spec in project.root.glob("runs/*/spec.json")]
        assert folders and all(JobResult.read(each.result).succeeded for each in folders), outcome
        assert project.run("report").status == 0
        return outcome, folders

    run.project = project
    return run


def test_vllm_bench_serve_measures_the_row(run):
    _, (folder,) = run("fixed-seq-len", {"isl": 32, "osl": 8, "search-space": [{"tp": 1, "conc-list": [2]}]})
    theirs = json.loads((folder.root / "benchmark/result.json").read_text())
    assert (theirs["max_concurrency"], theirs["output_lens"]) == (2, [8] * 20)
    assert json.loads(folder.serving.read_text())["output_tokens_per_s"] == theirs["output_throughput"]
    summary = JobResult.read(folder.result).summary
    assert 0 < summary["ttft_p50_s"] < summary["latency_p50_s"] <= summary["latency_p99_s"]


def test_three_arms_over_two_engines(run):
    rows = [{"prompt": f"{number}: {'Count on. ' * 16}", "answer": str(number)} for number in range(48)]
    run.project.write("prompts.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    arms = ["direct", "cache_aware", "consistent_hash"]
    scenario = {"data": {"path": "prompts.jsonl"}, "rows-per-session": 3, "max-response-len": 4, "conc": 4}
    scenario["gate"] = {"kind": "paired", "baseline": {"router": arms[0]}, "candidate": {"router": arms[1:]}}
    outcome, folders = run("replay", scenario | {"search-space": [{"gpus": int(ON_GPU), "router": arms}]})
    assert outcome.out.count("48 pairs") == 2
    for folder in folders:
        summary = JobResult.read(folder.result).summary
        records = [json.loads(line) for line in folder.requests.read_text().splitlines()]
        assert summary["failed_requests"] == 0
        assert {record["worker"] for record in records} == {"engine-0", "engine-1"}
        assert not any(record["cached_tokens"] for record in records if record["prompt"].endswith("turn 0"))
        share = sum(record["cached_tokens"] for record in records) / sum(record["prompt_tokens"] for record in records)
        assert summary["engine_cache_hit_rate"] == pytest.approx(share) and share > 0.1
    compared = run.project.run("compare", "--json", *(f"router={arm}" for arm in arms))
    assert len(json.loads(compared.out)["comparisons"]) == 2
