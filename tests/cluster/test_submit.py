"""What reaches sbatch, and what never does. Slurm's commands are stand-ins here, so that they can refuse."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.sweeps import LOCAL, SLURM

H100 = SLURM | {"gpus-per-node": 8}


def test_the_script_is_the_recorded_one(site):
    options = {"partition": "gpu", "account": "lab", "qos": "high", "constraint": "[a|b]", "gres": "gpu:h100"}
    extra = {"exclusive": True, "comment": "it's $(id) 100%"}
    site.configure(H100 | options | {"max-parallel": 2, "sbatch": extra}, jobs=3, gpus=2)
    assert "3 jobs to queue, 3.0 GPU-hours" in site.rollcall("submit")
    script = site.script(1).replace(str(site.project.runs), "RUNS").replace(sys.executable, "PYTHON")
    assert re.sub(r"\b[0-9a-f]{12,16}\b", "HEX", script) == Path(__file__).with_name("sbatch_record.txt").read_text()


def test_a_dry_run_offline_asks_and_writes_nothing(site):
    site.configure(H100, jobs=2)
    assert "#SBATCH --array=0-1\n" in site.rollcall("submit", "--dry-run", "--offline")
    assert not (site.slurm / "calls").read_text()
    assert not site.project.runs.exists()


@pytest.mark.parametrize(
    ("runner", "settings", "complaint"),
    [
        (H100, {"steps": 0}, "steps"),
        (H100, {"script": ["doomed"]}, "doomed"),
        (H100, {"time_limit": 1}, "a minute early"),
        (H100, {"time_limit": "2d"}, "allows 1440"),
        (H100 | {"partition": "gpus"}, {}, "Did you mean `gpu`?"),
        (H100 | {"sbatch": {"output": "x"}}, {}, "sets sbatch's --output itself"),
        (H100 | {"sbatch": {"comment": "a\n#SBATCH --x"}}, {}, "line break"),
        (H100 | {"account": "a\n"}, {}, "account"),
        (H100 | {"launcher": "enroot"}, {}, "image"),
        (LOCAL, {"multinode": True, "cpu_ranks": 2}, "is one machine"),
        (LOCAL | {"gpus-per-node": 2}, {}, "CUDA_VISIBLE_DEVICES gives"),
    ],
)
def test_a_doomed_job_is_refused(site, monkeypatch, runner, settings, complaint):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    site.configure(runner, **settings)
    assert complaint in site.rollcall("submit", "--offline", status=1)
    assert not site.calls("sbatch")
    assert not (site.project.runs / ".state").exists()


@pytest.mark.parametrize(("name", "complaint"), [("100%j", "'%'"), ("a\nb", "'\\n'"), ("a b", "cannot mount")])
def test_a_runs_folder_that_would_be_misread_is_refused(site, monkeypatch, tmp_path, name, complaint):
    monkeypatch.setenv("ROLLCALL_RUNS", str(tmp_path / name))
    site.configure(H100 | {"launcher": "enroot"})
    assert complaint in site.rollcall("submit", "--dry-run", "--offline", status=1)


@pytest.mark.parametrize(
    ("image", "imported"),
    [
        ("nvcr.io/nvidia/pytorch:20.12-py3", "nvcr.io#nvidia/pytorch:20.12-py3"),
        ("nvcr.io#nvidia/pytorch:20.12-py3", "nvcr.io#nvidia/pytorch:20.12-py3"),
        ("ubuntu:24.04", "registry-1.docker.io#library/ubuntu:24.04"),
        (f"vllm/vllm-openai:v0.26.0@sha256:{'0' * 64}", f"registry-1.docker.io#vllm/vllm-openai:sha256:{'0' * 64}"),
    ],
)
def test_images_are_imported_in_the_form_that_every_enroot_reads(site, image, imported):
    site.configure(H100 | {"launcher": "enroot"}, image=image)
    assert f"docker://{imported}," in site.rollcall("submit", "--dry-run", "--offline")


@pytest.mark.slow
def test_a_large_sweep_is_split_and_a_refused_array_is_queued_next_time(site):
    site.configure(H100, jobs=2500)
    (site.slurm / "refuse-sbatch-3").touch()
    assert "not queued: 498 jobs" in site.rollcall("submit", status=1)
    assert len(site.queue()) == 2002
    assert "498 jobs to queue" in site.rollcall("submit")
    assert [re.search(r"--array=(\S+)", site.script(n))[1] for n in (1, 2, 4)] == ["0-1000", "0-1000", "0-497"]

    queries = len(site.calls("squeue"))
    assert "2,500 jobs: 2,500 pending" in site.rollcall("status")
    assert len(site.calls("squeue")) == queries + 1
    assert "Nothing to queue" in site.rollcall("submit")
    assert len(site.queue()) == 2500


@pytest.mark.slow
def test_shells_that_submit_at_once_queue_each_job_once(site):
    site.configure(H100, jobs=10)
    shells = [site.project.start("submit") for _ in range(4)]
    outputs = [shell.communicate(timeout=200)[0] for shell in shells]
    assert [shell.returncode for shell in shells] == [0] * 4, outputs
    assert sorted(site.queued_job_ids()) == sorted(job["id"] for job in site.project.jobs())


@pytest.mark.slow
def test_fifty_killed_submits_lose_and_double_nothing(site):
    site.configure(H100)
    script = Path(__file__).parents[1] / "support" / "killed_submit.py"
    done = subprocess.run([sys.executable, script, site.project.root, "50"], capture_output=True, text=True)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [{"killed": True, "status": 0}] * 50, done.stderr
    queued = site.queued_job_ids()
    assert len(queued) == len(set(queued)) == 7 * 52
    assert set(site.project.states("*")) == {"pending"}


def test_jobs_of_different_sizes_get_their_share_of_a_node(site):
    site.configure(H100 | {"host-memory-gib": 2000}, search_space=[{"gpus": [1, 4]}])
    site.rollcall("submit")
    shares = [re.findall(r"^#SBATCH --(?:cpus-per-task|mem|array)=(\S+)", site.script(n), re.M) for n in (1, 2)]
    assert shares == [["8", "60800M"], ["32", "243200M"]]


def test_a_site_may_replace_or_drop_options(site):
    site.configure(H100 | {"sbatch": {"gpus-per-node": 1, "mem": False}})
    script = site.rollcall("submit", "--dry-run")
    assert "--gpus-per-node=1" in script
    assert not re.search("--gres|--mem|False", script)


def test_an_enclosing_job_does_not_leak_into_the_new_one(site, monkeypatch):
    for name in ("SLURM_JOB_ID", "SBATCH_PARTITION", "SBATCH_ACCOUNT", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    site.configure(H100 | {"partition": "gpu"})
    site.rollcall("submit")
    seen = re.findall(r"^(S(?:LURM|BATCH)_\w+)=", (site.slurm / "environment-1").read_text(), re.M)
    assert sorted(seen) == ["SBATCH_ACCOUNT", "SLURM_CONF"]


@pytest.mark.parametrize(("answer", "queued"), [(None, 0), ("n\n", 0), ("y\n", 4)])
def test_more_than_the_budget_is_asked_about(site, monkeypatch, answer, queued):
    keyboard = io.StringIO(answer)
    keyboard.isatty = lambda: answer is not None
    monkeypatch.setattr(sys, "stdin", keyboard)
    site.configure(H100 | {"gpu-hour-budget": 1.5}, jobs=4)
    assert "2.0 GPU-hours are above" in site.rollcall("submit", status=0 if queued else 1)
    assert len(site.queue()) == queued


def test_a_silent_slurm_is_not_taken_for_an_empty_queue(site):
    site.configure(H100)
    site.rollcall("submit")
    (site.slurm / "refuse-squeue").touch()
    assert "squeue failed" in site.rollcall("submit", status=1)
    assert len(site.calls("sbatch")) == 1


@pytest.mark.parametrize(("ending", "kind"), [("TIMEOUT", "time-out"), ("NODE_FAIL", "node"), (None, "stopped")])
def test_a_job_that_leaves_the_queue_without_a_result_is_lost(site, ending, kind):
    site.configure(H100)
    site.rollcall("submit")
    assert json.loads(site.rollcall("status", "--json"))[0]["reason"] == "Priority"
    (site.slurm / "queue").write_text(site.queue()[0].replace("PENDING", ending) + "\n" if ending else "")
    assert f"was lost ({kind})" in site.rollcall("status", status=1)
    assert "1 job to queue" in site.rollcall("submit")


@pytest.mark.slow
def test_waiting_outlasts_a_silent_slurm_and_needs_no_accounting(site):
    site.configure(H100)
    process = site.project.start("submit", "--wait")
    while "1 pending" not in (line := process.stdout.readline()):
        assert line
    (site.slurm / "refuse-squeue").touch()
    assert "Still waiting" in process.stdout.readline()
    (site.slurm / "queue").write_text("")
    (site.slurm / "refuse-squeue").unlink()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 1
    assert "was lost" in output
    assert "Still waiting" not in output
    assert not site.calls("sacct")


def test_targets_name_sweeps_jobs_and_keys(site):
    assert "Nothing has been submitted" in site.rollcall("status", status=1)
    site.configure(H100, jobs=3)
    site.rollcall("submit", "--where", "seed=0,1")
    site.rollcall("submit", "--where", "seed=2")

    def ids(*targets):
        return [job["id"] for job in json.loads(site.rollcall("status", "--json", *targets))]

    assert ids("sweep-1") + ids() == ids("tiny-*")
    assert len(ids("tiny-*")) == 3
    assert ids(ids()[0][:8]) == ids()
    assert "is no sweep, job id or entry key" in site.rollcall("status", "nonsense", status=1)
    assert "No log for 1 of 1" in site.rollcall("logs")


def test_a_dry_run_shows_the_containers_cache_with_its_variables_expanded(site, monkeypatch, tmp_path):
    site.configure(H100 | {"launcher": "enroot", "cache-dir": "$SCRATCH/images", "mounts": ["/data"]})
    monkeypatch.delenv("SCRATCH", raising=False)
    assert "names a variable that is not set" in site.rollcall("submit", "--dry-run", "--offline", status=1)
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    shown = site.rollcall("submit", "--dry-run", "--offline")
    assert f"# image cache: {tmp_path}/images\n" in shown and "# further mounts: /data\n" in shown


def test_status_shows_what_the_reward_leaves_out(site):
    site.configure(H100)
    site.rollcall("submit")
    summary = {"failed_samples": 1200, "eval_failed_samples": 2, "dropped_prompts": 3}
    site.project.write(f"runs/{site.queued_job_ids()[0]}/result.json", {"status": "succeeded", "summary": summary})
    site.end(1)
    assert "failed samples 1,200, failed held-out samples 2, long prompts dropped 3" in site.rollcall("status")
