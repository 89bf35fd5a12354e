"""Rows find scripts by InferenceX's naming, and run them as its launchers do. The scripts here only imitate its own."""

import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from tests.support.benchmarks import refusals, run_here, specs, write_scenario
from tests.support.project import MASTER

import rollcall_runner
from rollcall.cluster.images.container import Container
from rollcall.config.runner import Runner
from rollcall.spec import RunFolder
from rollcall.sweep.faults import faults_of
from rollcall_runner.runtime.errors import JobError

FOLDER = "benchmarks/single_node/fixed_seq_len"
SCRIPT = f"{FOLDER}/tiny_bf16_b200.sh"
LIBRARY, CLIENT = "benchmarks/benchmark_lib.sh", "utils/bench_serving/benchmark_serving.py"
ROW = "{isl: 1024, osl: 1024, search-space: [{tp: 1, conc-list: [4]}]}"
AGENTIC = "{search-space: [{tp: 1, conc-list: [4]}]}"
START = 'source "$(dirname "$0")/../../benchmark_lib.sh"\n'
RESULT = {"num_prompts": 3, "completed": 3, "output_throughput": 800, "median_tpot_ms": 20}
needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@pytest.fixture
def checkout(project, tmp_path, monkeypatch):
    """Its own runners.yaml has only labels."""
    project.write("configs/runners.yaml", "labels: {'cluster:b200-x': [b200-x_00], pool: [h200-y_0]}")
    project.write("../mine.yaml", "runners: {'cluster:b200-x': {executor: local, launcher: none}}")
    monkeypatch.setenv("ROLLCALL_RUNNERS", str(tmp_path / "mine.yaml"))
    write_scenario(project, "fixed-seq-len", ROW, runner="cluster:b200-x")
    project.write(LIBRARY, f'run_benchmark_serving() {{ {sys.executable} -S "$(pwd)/{CLIENT}" "$@"; }}')
    project.write(CLIENT, "import sys, neighbour\nopen(sys.argv[1], 'w').write(neighbour.RESULT)")
    project.write("utils/bench_serving/neighbour.py", f"RESULT = {json.dumps(RESULT)!r}")
    project.write(SCRIPT, START + "run_benchmark_serving /workspace/$RESULT_FILENAME.json\n")
    return project


@pytest.mark.parametrize(
    ("old", "new", "present", "found"),
    [
        ("", "", ["b200_vllm"], "b200_vllm"),
        ("vllm\n", "sglang\n", ["b200_vllm"], "b200"),
        ("vllm\n", "trt\n", ["b200_trt"], "b200_trt"),
        ("vllm\n", "trt\n", [], None),
        ("tp: 1", "tp: 1, spec-decoding: mtp", ["b200_vllm", "b200_mtp"], "b200_mtp"),
        ("tp: 1", "tp: 1, spec-decoding: mtp", [], None),
        ("cluster:b200-x", "pool", ["h200"], "h200"),
        ("cluster:b200-x", "h100-unlisted", ["h100"], "h100"),
        ("isl", "workspace: false, isl", [], None),
    ],
)
def test_a_row_finds_the_script_that_inferencex_s_launchers_would(checkout, old, new, present, found):
    checkout.edit(old, new)
    for name in present:
        checkout.write(f"{FOLDER}/tiny_bf16_{name}.sh", "")
    assert specs(checkout)[0].setting("script") == (found and f"{FOLDER}/tiny_bf16_{found}.sh")


def test_another_runner_keeps_the_label_s_script(checkout):
    assert checkout.plan("--set", "runner=mine")[0]["settings"]["script"] == SCRIPT


@needs_bubblewrap
def test_it_runs_in_workspace_with_its_variables_and_none_of_the_runner_s_paths(checkout, monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    monkeypatch.setenv("PYTHONPATH", f"{Path(rollcall_runner.__file__).parents[1]}:/of/the/image")
    checkout.edit("isl", "variables: {RANDOM_RANGE_RATIO: 1}, isl")
    checkout.write("server.log", "the project's own")
    told = (
        "$PWD $0 $RESULT_DIR $EXP_NAME $SCENARIO_SUBDIR $RUNNER_TYPE $RANDOM_RANGE_RATIO $PYTHONPATH $((PORT < 20768))"
    )
    checkout.append(SCRIPT, f'echo "{told}" > /workspace/server.log')
    folder, summary = run_here(*specs(checkout))
    assert summary["output_tokens_per_s"] == 800
    assert (folder.root / "benchmark/server.log").read_text().split() == [
        *("/workspace", SCRIPT, "/workspace/results", "tiny_1k1k", "fixed_seq_len/", "cluster:b200-x"),
        *("1", "/of/the/image", "1"),
    ]
    assert sorted(os.listdir(folder.root / "benchmark")) == ["result.json", "server.log"]  # noqa: PTH208
    assert checkout.read("server.log") == "the project's own"


def test_a_row_with_a_script_of_its_own_keeps_the_results_folder(checkout):
    checkout.write("mine.sh", f"echo '{json.dumps(RESULT)}' > result.json; echo $PWD $RESULT_DIR > told")
    checkout.edit("isl", "script: mine.sh, isl")
    folder, _ = run_here(*specs(checkout))
    assert (folder.root / "benchmark/told").read_text().split() == [str(folder.root / "benchmark")] * 2


@pytest.mark.parametrize(("image", "place"), [("a/b:1", "/workspace"), ("lmsysorg/sglang:deepseek-v4-hopper", "/ix")])
def test_a_container_gets_the_workspace_and_no_overlay(checkout, tmp_path, image, place):
    runner = Runner("boxed", {"executor": "local", "launcher": "enroot", "mounts": [f"/theirs:{place}"]})
    container = Container("r#i:sha256:0", runner, Path("launch.sh"), Path(os.devnull), tmp_path / "cache")
    spec = dataclasses.replace(*specs(checkout), image=image)
    argv, environment = container.runner_command(spec, tmp_path, Path("/code"), [], [])[:2]
    assert f"{tmp_path}/benchmark:{place}:rw" in environment["CONTAINER_MOUNTS"].split("\n")
    assert "/code" in argv
    assert "overlays" not in environment["CONTAINER_MOUNTS"] + " ".join(argv)


@pytest.mark.parametrize("path", [SCRIPT, LIBRARY, CLIENT, "benchmarks/single_node/chat.jinja"])
def test_what_the_script_runs_is_part_of_the_job(checkout, path):
    checkout.append(SCRIPT, 'cat "$(dirname "$0")/../chat.jinja"\n')
    checkout.write("benchmarks/single_node/chat.jinja", "")
    (before,) = specs(checkout)
    checkout.write(f"{FOLDER}/tiny_bf16_h100.sh", "")
    assert specs(checkout)[0].id == before.id
    checkout.append(path, "\n")
    assert specs(checkout)[0].id != before.id
    assert path in before.provenance["files"]


@pytest.mark.parametrize("gone", [SCRIPT, "benchmarks"])
def test_a_vllm_row_without_its_script_is_refused_until_it_opts_out(checkout, gone):
    (checkout.root / gone).rename(checkout.root / "gone")
    (finding,) = [each for each in checkout.submission(offline=True).findings if each.severity == "blocking"]
    assert finding.rule == "script" and SCRIPT in finding.message and "`workspace: false`" in finding.fix
    without = specs(checkout)[0].id
    checkout.edit("isl", "workspace: false, isl")
    assert [job.id for job in checkout.submission(offline=True).jobs] == [without]


def test_so_is_a_row_of_a_checkout_s_master_file_in_another_project(checkout, tmp_path):
    checkout.write("../other/configs/runners.yaml", "")
    found = checkout.at(tmp_path / "other").submission(offline=True, configs=[str(checkout.root / MASTER)]).findings
    assert ("script", "blocking") in [(each.rule, each.severity) for each in found]


def test_an_earlier_result_without_the_script_s_flags_is_outdated(checkout):
    checkout.edit("isl", "workspace: false, isl")
    (spec,) = specs(checkout)
    spec.provenance["submitted_with"] = "rollcall submit"
    assert faults_of(spec, RunFolder(checkout.root)) == []
    del spec.provenance["corrections"]
    assert faults_of(spec, RunFolder(checkout.root)) == ["a row of InferenceX's ran without its script's flags"]


@pytest.mark.parametrize("missing", [LIBRARY, CLIENT])
def test_a_checkout_without_what_the_script_needs_is_refused(checkout, missing):
    assert refusals(checkout) == []
    (checkout.root / missing).unlink()
    (refusal,) = refusals(checkout)
    assert f"needs {missing}" in refusal


@needs_bubblewrap
def test_an_agentic_script_needs_its_submodule_and_must_write_its_result(checkout):
    write_scenario(checkout, "agentic-coding", AGENTIC, runner="cluster:b200-x")
    script = "benchmarks/single_node/agentic/tiny_bf16_b200_vllm.sh"
    checkout.write(script, 'install_agentic_deps\nmkdir "$RESULT_DIR"\n')
    assert "git submodule update --init" in refusals(checkout)[0]
    checkout.write("utils/aiperf/pyproject.toml", "")
    checkout.write("utils/aiperf/.git", "gitdir: ../../.git/modules/aiperf\n")
    ids = set()
    for commit in "12":
        checkout.write(".git/modules/aiperf/HEAD", commit)
        ids.add(specs(checkout)[0].id)
    assert len(ids) == 2 and not any(".git" in name for name in specs(checkout)[0].provenance["files"])
    with pytest.raises(JobError, match="ended without writing"):
        run_here(*specs(checkout))
    checkout.append(script, 'echo "$EXP_NAME $KV_OFFLOADING $TOTAL_CPU_DRAM_GB" > $RESULT_FILENAME.json')
    folder, _ = run_here(*specs(checkout))
    assert (folder.root / "benchmark/result.json").read_text() == "tiny_tp1_conc4_kvnone none 0\n"


@pytest.mark.slow
@needs_bubblewrap
def test_status_shows_a_script_s_error_even_if_it_exits_with_0(checkout):
    checkout.write(SCRIPT, "echo 'ValueError: no such backend' > server.log; nothing; seq 99")
    assert checkout.run("run", "--offline").status == 1
    shown = checkout.run("status").out
    assert all(words in shown for words in ("ValueError: no such backend", "nothing: command not found")), shown
