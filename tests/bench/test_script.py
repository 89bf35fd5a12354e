import json

import psutil
import pytest
from tests.support.benchmarks import refusals, run_here, specs, write_scenario
from tests.support.jobs import run_folder, start_runner

from rollcall.spec import JobResult
from rollcall_runner.runtime.errors import JobError

ROW = "{isl: 8, osl: 4, script: bench.sh, search-space: [{tp: 4, ep: 2, dp-attn: true, conc-list: [16]}]}"
RESULT = {"num_prompts": 3, "completed": 3, "output_throughput": 800, "median_tpot_ms": 20, "p99_ttft_ms": 500}


def saving(result):
    return f"echo '{json.dumps(result)}' > \"$RESULT_DIR/$RESULT_FILENAME.json\"\n"


def job(project, script, kind="fixed-seq-len", scenario=ROW):
    project.write("bench.sh", script)
    write_scenario(project, kind, scenario, runner="node", framework="sglang", model="org/$(touch pwned)")
    return specs(project)[0]


def test_a_script_gets_inferencex_s_variables_and_leaves_nothing_running(project):
    told = 'echo "$MODEL|$TP|$EP_SIZE|$DP_ATTENTION|$CONC|$ISL|$OSL|$MAX_MODEL_LEN|$KV_OFFLOADING|$FRAMEWORK" > told\n'
    folder, summary = run_here(job(project, f"set -eu\n{told}sleep 600 &\necho $! > server\n{saving(RESULT)}"))
    assert (folder.root / "benchmark/told").read_text() == "org/$(touch pwned)|4|2|true|16|8|4|268||sglang\n"
    assert (summary["output_tokens_per_s_per_gpu"], summary["ttft_p99_s"]) == (200, 0.5)
    written = {"concurrency": 16, "output_tokens_per_s": 800, "user_tokens_per_s": 50, "version": 1}
    assert json.loads(folder.serving.read_text()) == written
    assert not list(project.root.rglob("pwned"))
    server = int((folder.root / "benchmark/server").read_text())
    _, alive = psutil.wait_procs([each for each in psutil.process_iter() if each.pid == server], timeout=0.3)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo no such model; exit 4", "(?s)exit status 4.*no such model"),
        ("echo 'Error: not set:'; echo '  - DRAFT'; exit 1", "(?s)exit status 1.*not set.*- DRAFT"),
        ("echo no such client", "(?s)ended without writing.*no such client"),
        (saving([1]), "no JSON object"),
        (saving(RESULT | {"completed": 2, "errors": ["", "Bad Request"]}), "1 of 3 requests failed.*Bad Request"),
        (saving(RESULT | {"median_tpot_ms": 0}), "no positive `median_tpot_ms`"),
    ],
)
def test_a_script_that_measured_nothing_sound_fails_its_job(project, script, words):
    with pytest.raises(JobError, match=words):
        run_here(job(project, script))


def test_an_agentic_script_must_leave_a_result(project):
    scenario = "{script: bench.sh, search-space: [{tp: 1, conc-list: [2]}]}"
    folder, _ = run_here(job(project, 'echo "$IS_AGENTIC $CONC" > "$RESULT_DIR/seen"', "agentic-coding", scenario))
    assert (folder.root / "benchmark/seen").read_text() == "1 2\n"
    with pytest.raises(JobError, match="without a result"):
        run_here(job(project, "true", "agentic-coding", scenario))


def test_the_script_is_part_of_the_job(project):
    first, second = job(project, "true"), job(project, "false")
    assert first.id != second.id
    assert first.provenance["files"] == ["bench.sh"]


@pytest.mark.parametrize(
    ("script", "scenario", "words"),
    [
        (b"true\nif then\n", ROW, "bench.sh: line 2: syntax error"),
        (b"true\r\n", ROW, "CR LF"),
        (b"true", ROW.replace("isl", "variables: {TP: 2}, isl"), "`variables` sets TP"),
        (b"true", ROW.replace("bench.sh", "other.sh"), "there is no file"),
        (b"true", ROW.replace("isl", "server: {enforce-eager: true}, isl"), "`server` does not reach a `script`"),
    ],
)
def test_a_doomed_script_is_refused_before_the_queue(project, script, scenario, words):
    job(project, script, scenario=scenario)
    (refusal,) = refusals(project)
    assert words in refusal


def test_a_script_outside_the_project_is_refused(project):
    write_scenario(project, "fixed-seq-len", ROW.replace("bench.sh", "../bench.sh"), runner="node")
    assert [finding["message"] for finding in project.check()] == ["`script` must be inside the project."]


POOLS = "prefill: {num-worker: 2, tp: 4, additional-settings: [A=b c]}, decode: {num-worker: 1, tp: 8}"


def job_on_nodes(project, script, pools=POOLS):
    project.write("bench.sh", script)
    scenario = f"{{isl: 8, osl: 4, script: bench.sh, search-space: [{{{pools}, conc-list: [4, 9]}}]}}"
    write_scenario(project, "fixed-seq-len", scenario, runner="node", framework="dynamo-trt")
    project.edit("multinode: false", "multinode: true")


@pytest.mark.slow
@pytest.mark.parametrize("worker", ["sleep 600", "exit 7"])
def test_each_node_runs_the_script_until_the_first_has_measured(project, tmp_path, worker):
    script = f"""
        told="$NNODES $MASTER_ADDR $PREFILL_NUM_WORKERS $DECODE_TP $A"
        if [ $NODE_RANK = 1 ]; then echo "$told" > {tmp_path}/up; {worker}; fi
        until [ -s {tmp_path}/up ] && [ '{worker}' != 'exit 7' ]; do sleep 0.1; done
        for conc in $CONC_LIST; do echo '{json.dumps(RESULT)}' > ${{RESULT_FILENAME}}_$conc.json; done
    """
    job_on_nodes(project, script)
    folder = run_folder(tmp_path / "run", *specs(project))
    nodes = [start_runner(folder, arguments=[f"--node={n}", "--meeting=a", "--address=127.0.0.1"]) for n in range(2)]
    try:
        outputs = [node.communicate(timeout=60)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert (tmp_path / "up").read_text() == "2 127.0.0.1 2 8 b c\n"
    result = JobResult.read(folder.result)
    if worker == "exit 7":
        assert result.error.startswith("node 1") and "exit status 7" in result.error
    else:
        assert [node.returncode for node in nodes] == [0, 0], outputs
        assert [json.loads(line)["concurrency"] for line in folder.serving.read_text().splitlines()] == [4, 9]
        assert result.summary["output_tokens_per_s_per_gpu"] == 800 / 16


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("num-worker: 2", "num-worker: 1", "pools of 4 and 8"), ("A=b c", "BASH_ENV=b", "BASH_ENV")],
)
def test_pools_that_cannot_be_given_to_a_script_are_refused(project, old, new, words):
    job_on_nodes(project, "true", POOLS.replace(old, new))
    (refusal,) = refusals(project)
    assert words in refusal
