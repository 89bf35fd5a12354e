import json
from pathlib import Path

import pytest
from tests.support.benchmarks import refusals, specs, write_scenario
from tests.support.project import QWEN3_30B

from rollcall_runner.bench.fixed_lengths import client_arguments, server_arguments


def write_row(project, row, lengths="isl: 8, osl: 4", **entry):
    write_scenario(project, "fixed-seq-len", f"{{{lengths}, search-space: [{{{row}, conc-list: [4]}}]}}", **entry)


def commands(project, row):
    write_row(project, row, runner="node")
    (spec,) = specs(project)
    return server_arguments(spec.fixed_lengths, 12), client_arguments(
        spec.fixed_lengths, Path("model"), "url", Path("results")
    )


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ("tp: 4, ep: 1", "--tensor-parallel-size 4"),
        ("tp: 4, ep: 4", "--tensor-parallel-size 4 --enable-expert-parallel"),
        ("tp: 4, ep: 4, dp-attn: true", "--data-parallel-size 4 --enable-expert-parallel"),
        ("tp: 1, pp: 2", "--pipeline-parallel-size 2"),
    ],
)
def test_the_row_lays_the_server_out(project, row, flags):
    server, client = commands(project, row)
    assert " ".join(server).startswith(f"{flags} --max-model-len")
    assert "/v1/completions" in client


def test_speculation_is_measured_with_the_chat_template(project):
    server, client = commands(project, "tp: 1, spec-decoding: draft_model, draft-model: org/small, spec-tokens: 3")
    speculation = json.loads(server[server.index("--speculative-config") + 1])
    assert speculation == {"method": "draft_model", "model": "org/small", "num_speculative_tokens": 3}
    assert "/v1/chat/completions" in client


@pytest.mark.parametrize(
    ("row", "entry", "words"),
    [
        ("tp: 1", {"framework": "sglang"}, "not `sglang`. Add `script: PATH`"),
        ("tp: 4, ep: 2", {}, "Set `ep: 4` or `ep: 1`"),
        ("tp: 1, spec-decoding: draft_model", {}, "Add `draft-model`"),
        ("tp: 1, spec-tokens: 2", {}, "`spec-tokens` is not used"),
        ("tp: 3", {"model": "./model"}, "tp 3 does not divide its 32 attention heads"),
        ("tp: 1, isl: 40960", {"model": "./model"}, "40960 positions, but isl + osl is 40964"),
        (f"tp: 1, model-revision: {'a' * 40}", {"model": "./model"}, "a folder has no revisions"),
    ],
)
def test_a_doomed_row_is_refused_before_the_queue(project, row, entry, words):
    project.write("model/config.json", json.dumps(QWEN3_30B))
    write_row(project, row, runner="node", **entry)
    (refusal,) = refusals(project)
    assert refusal.startswith("configs/test-master.yaml:11") and words in refusal


def test_a_runner_without_gpus_serves_on_the_cpu(project):
    write_row(project, "tp: 1")
    assert specs(project)[0].gpus == 0
    assert project.found() == [] and refusals(project) == []


def test_a_hub_model_that_the_row_cannot_serve_stops_a_submission(project):
    write_row(project, "tp: 3", runner="node")
    (finding,) = project.submission(offline=True).findings
    assert finding.rule == "fit" and "tp 3 does not divide its 32 attention heads" in finding.message
