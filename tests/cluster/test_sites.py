"""What real sites do differently: their nodes, their wrappers around Slurm's commands, and a runner's keys for them."""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys

import pytest
from tests.support.sweeps import SLURM

from rollcall.cluster.host import slurm
from rollcall.cluster.node import supervisor
from rollcall.spec import JobSpec, RunFolder

pytestmark = pytest.mark.slow
EIGHT = SLURM | {"gpus-per-node": 8}


def wrap(site, name, script):
    """Puts a script in a command's place. `$plain` is the stand-in that was there."""
    (plain := site.slurm / "plain" / name).parent.mkdir(exist_ok=True)
    if (site.slurm / name).exists():
        (site.slurm / name).rename(plain)
    (site.slurm / name).write_text(f"#!/bin/sh\nplain={plain}\n{script}\n")
    (site.slurm / name).chmod(0o755)


def nodes(site, *kinds):
    wrap(site, "sinfo", "\n".join(f"echo 'gpu*|{cpus}|{mib}|infinite|{gres}'" for cpus, mib, gres in kinds))


def options(site, number=1):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", site.script(number), re.MULTILINE))


def doctor(site):
    return json.loads(site.rollcall("doctor", "--json", status=None))


def test_a_whole_node_job_leaves_slurm_its_own_cores_and_memory(site):
    site.project.write(
        site.slurm / "nodes", "NodeName=a CPUEfctv=60 CPUTot=64 RealMemory=512000 MemSpecLimit=64000 Partitions=x,gpu\n"
    )
    site.configure(EIGHT, gpus=8)
    site.rollcall("submit")
    assert (options(site)["cpus-per-task"], options(site)["mem"]) == ("60", "425600M")


def test_each_type_of_gpu_has_its_own_nodes_and_a_slice_is_no_gpu(site):
    mig = "gpu:a100:3(S:0,1),gpu:1g.10gb:7(S:0),shard:a100:24"
    nodes(site, (32, 128000, "gpu:3090:4"), (128, 2000000, "gpu:h100:8(S:0-1)"), (64, 512000, mig))
    site.configure(EIGHT | {"gres": "gpu:h100"})
    site.rollcall("submit")
    assert options(site)["cpus-per-task"] == "16"
    proposed = doctor(site)["runners"]
    assert {name: runner["gpus-per-node"] for name, runner in proposed.items()} == {
        "gpu-3090": 4,
        "gpu-h100": 8,
        "gpu-a100": 3,
    }
    site.configure(proposed["gpu-3090"] | {"launcher": "none"}, lr=1e-5)
    site.rollcall("submit")
    assert options(site, 2)["gres"] == "gpu:3090:1"


@pytest.mark.parametrize(
    "answer", ["s/Submitted batch job //", "s/.* \\(.*\\)/\\1;test/", "s/$/ on cluster test\\n30/"]
)
def test_wrappers_may_add_lines_and_reword_sbatchs_answer(site, answer):
    for name in ("sinfo", "squeue", "scontrol"):
        wrap(site, name, 'echo "Welcome | mind the maintenance"; echo; exec $plain "$@"')
    wrap(site, "sbatch", f"echo 'Your job 77 is checked'; $plain \"$@\" | sed '{answer}'")
    site.configure(EIGHT)
    assert "in Slurm as 1." in site.rollcall("submit")
    assert "1 pending" in site.rollcall("status")


@pytest.mark.parametrize(("form", "asked"), [("gpus-per-node", "h100:8"), ("gpus", "h100:16")])
def test_doctor_finds_the_form_in_which_the_site_takes_gpus(site, form, asked):
    wrap(site, "sbatch", f'case "$*" in --test-only*--{form}=*) ;; --test-only*) exit 1 ;; esac; exec $plain "$@"')
    site.configure(EIGHT)
    site.configure(doctor(site)["runners"]["gpu"] | {"launcher": "none"}, multinode=True, gpus=16)
    site.rollcall("submit")
    assert {name: value for name, value in options(site).items() if name.startswith("g")} == {form: asked}


def test_doctor_proposes_what_can_start_with_this_shells_modules_and_variables(site, monkeypatch):
    for name, script in {"enroot": "echo 4.1.2", "apptainer": "echo 1.4.5", "unshare": "exit 1"}.items():
        wrap(site, name, script)
    which = shutil.which
    monkeypatch.setattr("shutil.which", lambda name: None if name == "squashfuse" else which(name))
    shell = {"LOADEDMODULES": "cuda/12.8:apptainer", "NCCL_IB_HCA": "mlx5", "ENROOT_TOKEN": "a-long-secret"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    site.configure(EIGHT).write("runners/modules.sh", "")
    found = doctor(site)
    texts = {check["subject"]: check["text"] for check in found["checks"]}
    assert "`module load cuda/12.8 apptainer` to runners/modules.sh" in texts["setup"]
    assert "`private-network: false`: site." in texts["namespaces"]
    wanted = {"launcher": "apptainer", "setup": "runners/modules.sh", "private-network": False}
    assert found["runners"]["gpu"].items() >= wanted.items()
    assert found["runners"]["gpu"]["variables"].items() & shell.items() == {("NCCL_IB_HCA", "mlx5")}


def test_the_import_job_keeps_the_qos_and_the_sites_options(site):
    site.project.write("configs/policy.yaml", {"severities": {"image-public": "off"}})
    extra = {"comment": "grant-7", "exclusive": True, "mem-per-gpu": "1G"}
    runner = EIGHT | {
        "launcher": "enroot",
        "import-partition": "cpu",
        "qos": "low",
        "constraint": "ib",
        "sbatch": extra,
    }
    site.configure(runner | {"arch": platform.machine()}, image=f"registry.example/a@sha256:{'0' * 64}")
    site.rollcall("submit", "--offline")
    importer = options(site)
    assert (importer["qos"], importer["comment"], importer["partition"]) == ("low", "grant-7", "cpu")
    assert not importer.keys() & {"exclusive", "mem-per-gpu", "gres", "constraint"}


def test_nodes_of_another_architecture_need_a_python_of_their_own(site, monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    site.configure(EIGHT | {"arch": "aarch64"})
    assert "give that environment's Python as `python`" in site.rollcall("submit", status=1)
    (python := tmp_path / "arm python").symlink_to("/only/on/the/nodes")
    site.configure(EIGHT | {"arch": "aarch64", "python": str(python)})
    site.rollcall("submit")
    assert f" '{python}' -u -m submitit" in site.script(1)


def test_retry_keeps_setup_and_variables_and_takes_env_from_its_own_shell(site, monkeypatch):
    site.project.write("runners/site.sh", 'export FROM_SETUP="$BOTH on the node" OF_RUNNER=lost; ulimit -S -n 345')
    runner = EIGHT | {"setup": "runners/site.sh", "env": ["MY_KEY"], "variables": {"OF_RUNNER": 1, "BOTH": "runner"}}
    monkeypatch.setenv("MY_KEY", "first-secret")
    site.configure(runner, variables={"BOTH": "'$(scenario)'"}, reward="limit:files")
    site.project.write("limit.py", "from resource import *\ndef files(a, b): return getrlimit(RLIMIT_NOFILE)[0]")
    site.rollcall("submit")
    site.rollcall("cancel")
    site.configure(EIGHT).write("runners/site.sh", "exit 1")
    site.rollcall("retry")
    monkeypatch.setenv("MY_KEY", "second-secret")
    assert site.start_task(2).wait(100) == 0
    ((start,), (job_id,)) = site.project.starts(), site.queued_job_ids()
    seen = [start["environment"][name] for name in ("FROM_SETUP", "OF_RUNNER", "BOTH", "MY_KEY")]
    assert seen == ["'$(scenario)' on the node", "1", "'$(scenario)'", "second-secret"]
    assert site.project.result(job_id)["summary"]["reward_last"] == 345
    assert start["environment"]["TRITON_CACHE_DIR"].startswith(os.environ["TMPDIR"])
    stored = [path for path in site.project.runs.rglob("*") if path.is_file() and path.name != "starts.jsonl"]
    assert not [path for path in stored if re.search(b"(first|second)-secret", path.read_bytes())]


def test_a_name_in_env_that_the_shell_lacks_is_warned_of(site):
    site.configure(EIGHT | {"env": ["NEVER_SET", "PATH"]})
    assert "passes on NEVER_SET, which this shell has not set" in site.rollcall("submit")


def test_a_setup_that_fails_is_the_jobs_failure(site):
    site.configure(EIGHT | {"setup": "site.sh"})
    assert "site.sh does not exist" in site.rollcall("submit", status=1)
    site.project.write("site.sh", "module load cuda\r\n")
    assert "Windows line ends" in site.rollcall("submit", status=1)
    site.project.write("site.sh", "echo no such module; false")
    site.rollcall("submit")
    assert site.start_task(1).wait(100) == 1
    assert re.search(
        r"failed \(launch\).*`setup` ended with status 1.*no such module", site.rollcall("status", status=1), re.S
    )


def test_only_a_scenarios_variables_are_a_part_of_the_id(site):
    def ids(runner=EIGHT, **settings):
        site.configure(runner, **settings)
        return [job["id"] for job in json.loads(site.rollcall("plan", "--json"))]

    assert ids() == ids(variables={}) == ids(EIGHT | {"variables": {"A": "1"}})
    assert len({*ids(), *ids(variables={"A": [0, "x"]})}) == 3
    site.configure(EIGHT, variables={"CUDA_VISIBLE_DEVICES": "0"})
    assert "one that Slurm or Rollcall sets" in site.rollcall("check", "--offline", status=1)


@pytest.mark.parametrize(("failures", "terminated", "goes_on"), [(1, True, True), (9, False, True), (9, True, False)])
def test_a_silent_squeue_does_not_end_a_job_at_its_time_limit(tmp_path, monkeypatch, failures, terminated, goes_on):
    answers, handlers = iter([None] * failures + ["Welcome\nRUNNING\n"]), {}

    def ask(*command):
        if answer := next(answers):
            return answer
        raise slurm.SlurmError("timed out")

    monkeypatch.setattr(slurm, "ask", ask)
    monkeypatch.setattr(supervisor, "_PAUSES_S", (0, 0))
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    spec = JobSpec("job", "key", "rl", "org/model", "bf16", "vllm", 1, 1, {})
    watching = supervisor.Supervisor(spec, RunFolder(tmp_path), tmp_path / "log", 30, lambda: None)
    if terminated:
        handlers[signal.SIGTERM](signal.SIGTERM, None)
    assert watching.may_go_on() == goes_on


@pytest.mark.parametrize(("task", "status"), [("$$", 0), ("1", 143)])
def test_a_runner_that_is_slurms_own_task_takes_sigterm_as_the_request_to_save(task, status):
    code = (
        "from rollcall_runner.runtime.interrupts import *; warning = TimeWarning(); exit_on_termination(); "
        "signal.raise_signal(signal.SIGTERM); assert warning.received"
    )
    assert subprocess.call(["sh", "-c", f'SLURM_TASK_PID={task} exec "$0" -c "$1"', sys.executable, code]) == status


def test_a_time_warning_to_every_process_reaches_the_runner_and_kills_none_of_its_children():
    code = (
        "import subprocess; from rollcall_runner.runtime.interrupts import *; warning = TimeWarning(); "
        "child = subprocess.Popen(['cat'], stdin=subprocess.PIPE); assert not warning.received; "
        "os.killpg(0, signal.SIGUSR2); child.communicate(); assert warning.received; sys.exit(child.returncode)"
    )
    assert subprocess.call([sys.executable, "-c", code], start_new_session=True) == 0
