"""Jobs in containers: a real registry and Slurm, and the real enroot where it is on PATH, or else the stand-in.

ROLLCALL_TEST_PYXIS names a spank_pyxis.so built for the tests' Slurm; with it and the real enroot, pyxis is tested too.
"""

import json
import os
import platform
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.support.images import IMAGE_CONFIG, host_mounts, image_layer, overlay_wheel
from tests.support.models import tiny_model
from tests.support.registry import running_registry
from tests.support.sandbox import Sandbox
from tests.support.slurm import Slurm
from tests.support.sweeps import LOCAL, SLURM, SweepProject, is_running, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.guest]
REPOSITORY = Path(__file__).parents[2]
PYXIS = os.environ.get("ROLLCALL_TEST_PYXIS")
WRAPPER = """#!/bin/sh
[ -z "$ENROOT_TEST" ] || echo "$*" >> "$ENROOT_TEST/calls"
{variables}
exec {enroot} "$@"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not shutil.which("mksquashfs"):
        pytest.skip("needs squashfs-tools")
    folder = tmp_path_factory.mktemp("site")
    (folder / "bin").mkdir()
    enroot = shutil.which("enroot") or f"{sys.executable} -I {REPOSITORY / 'tests/support/enroot.py'}"
    environment = {f"ENROOT_{name}_PATH": str(folder / name.lower()) for name in ("CACHE", "DATA", "CONFIG")}
    environment |= {"ENROOT_ALLOW_HTTP": "y", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder / "wheels")}
    if shutil.which("enroot"):  # its own configuration, less the hooks that look for cgroups and real GPUs
        places = (Path(enroot).resolve().parents[1] / "etc/enroot", Path("/etc/enroot"))
        shutil.copytree(
            next(filter(Path.exists, places)), folder / "etc", ignore=shutil.ignore_patterns("*cgroups*", "*nvidia*")
        )
        environment["ENROOT_SYSCONF_PATH"] = str(folder / "etc")
    variables = "\n".join(f"export {name}={value}" for name, value in environment.items())  # pyxis would drop them
    (folder / "bin/enroot").write_text(WRAPPER.format(enroot=enroot, variables=variables))
    (folder / "bin/enroot").chmod(0o755)
    with Sandbox() as sandbox, ExitStack() as cleanup:
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        with sandbox.network():
            registry = cleanup.enter_context(running_registry(folder))
            digest = registry.push("test/image:1", architecture, [image_layer()], IMAGE_CONFIG, oci=False)["digest"]
        (folder / "slurm").mkdir()
        (folder / "slurm/plugstack.conf").write_text(f"required {PYXIS}\n" if PYXIS else "")
        environment["PATH"] = f"{folder / 'bin'}:{os.environ['PATH']}"
        slurm = Slurm(sandbox, folder / "slurm", environment=environment)
        lock = overlay_wheel(folder / "wheels")
        yield SimpleNamespace(slurm=slurm, host=registry.host, digest=digest, lock=lock, wheels=folder / "wheels")


class ContainerProject(SweepProject):
    def __init__(self, site, folder, scripted=True):
        environment = site.slurm.environment | {"ENROOT_TEST": str(folder)}
        super().__init__(folder / "project", site.slurm.sandbox.prefix, environment, scripted)
        self.site = site
        self.write("configs/policy.yaml", {"registries": [site.host]})
        self.write("images/overlay-requirements.txt", site.lock)

    def configure(self, runner, launcher="enroot", **settings):
        mounts = [*host_mounts(), str(self.site.wheels), *runner.get("mounts", ())]
        runner = runner | {"launcher": launcher, "arch": platform.machine(), "mounts": mounts}
        return super().configure(runner, image=f"{self.site.host}/test/image:1", **settings)

    def calls(self, command):
        return [line for line in (self.root.parent / "calls").read_text().splitlines() if line.startswith(command)]


@pytest.fixture
def project(site, tmp_path):
    project = ContainerProject(site, tmp_path)
    yield project
    project.clean_up()


@pytest.mark.long("rollcall_runner.rl.job")
def test_the_real_runner_trains_on_two_nodes_in_the_image(site, tmp_path):
    project = ContainerProject(site, tmp_path, scripted=False)
    tiny_model(project.root / "model")
    project.write(
        "reward.py", "import from_overlay\ndef score(completion, answer): return from_overlay.letters(completion)"
    )
    small = {"prompts_per_step": 1, "max_prompt_len": 64, "max_response_len": 8, "lr": 1e-2}
    small |= {"multinode": True, "cpu_ranks": 2, "samples_per_prompt": 4, "reward": "reward:score"}
    runner = {"executor": "slurm", "import-partition": "cpu"}
    output = project.configure(runner, rollout={"engine": "embedded"}, **small).rollcall("run", patience_s=3000)

    assert "step 3/3" in output
    (job,) = project.jobs()
    metrics = [json.loads(line) for line in (project.runs / job["id"] / "metrics.jsonl").read_text().splitlines()]
    assert max(row["train/grad_norm"] for row in metrics) > 0
    assert (Path(project.result(job["id"])["summary"]["checkpoint"]) / "config.json").exists()
    assert max(row["train/rollout_logprob_abs_diff"] for row in metrics) < 1e-4
    assert "on 2 × cpu" in project.rollcall("logs")
    assert sorted(call.count("--node=1") for call in project.calls("start") if "rollcall_runner" in call) == [0, 1]


@pytest.mark.long
def test_a_container_that_cannot_start_is_not_blamed_on_the_overlay(project):
    output = project.configure(LOCAL | {"mounts": ["/nonesuch"]}).rollcall("run", status=1)
    assert "failed (launch)" in output
    assert "/nonesuch" in output
    assert "step 3/3" in project.configure(LOCAL).rollcall("run")


@pytest.mark.long
def test_each_node_of_a_job_starts_its_own_container(project):
    launcher = "pyxis" if PYXIS and shutil.which("enroot") else "enroot"
    project.configure(SLURM, launcher, multinode=True, gpus=4, script=["hold=1"]).rollcall("submit")
    wait_for(lambda: len(project.starts()) == 2, "both nodes")
    assert len(project.calls("import")) == 1
    seen = {start["node"]: start["environment"] for start in project.starts()}
    assert [seen[node]["CUDA_VISIBLE_DEVICES"] for node in (0, 1)] == ["0,1"] * 2
    assert launcher == "enroot" or [seen[node]["SLURMD_NODENAME"] for node in (0, 1)] == ["n1", "n2"]
    assert [job["state"] for job in project.finish()] == ["succeeded"]


@pytest.mark.parametrize("launcher", ["enroot", "pyxis"])
def test_slurm_jobs_start_in_the_imported_image_and_get_their_signals(project, launcher):
    if launcher == "pyxis" and not (PYXIS and shutil.which("enroot")):
        pytest.skip("needs the real enroot, and ROLLCALL_TEST_PYXIS")
    slurm = project.site.slurm
    # pyxis runs the job as a step of its own, whose orphans only Slurm's cgroups could find.
    script = ["hold=2", "leave-child"] if launcher == "enroot" else ["hold=2", "save-for=8"]
    project.environment |= {"MY_SECRET": "s3cret $(value)", "NOT_PASSED": "1"}
    runner = SLURM | {"import-partition": "cpu", "env": ["MY_SECRET"]}
    project.configure(runner, launcher, jobs=2, script=[*script, "import=from_overlay"]).rollcall("submit")
    project.await_steps(4)
    (call,) = project.calls("import")
    assert call.endswith(f" docker://{project.site.host}#test/image:{project.site.digest}")
    logs = [log.read_text() for log in project.runs.glob("*/logs/job.log")]
    assert len(logs) == 2 and "importing" not in "".join(logs), "the job without GPUs should have done it"
    assert {start["environment"]["CUDA_VISIBLE_DEVICES"] for start in project.starts()} <= {"0", "1"}
    for start in project.starts():
        seen = start["environment"]
        assert (seen["FROM_THE_IMAGE"], seen["MY_SECRET"]) == ("yes", "s3cret $(value)")
        assert ("NOT_PASSED" in seen) == (launcher == "pyxis")
        assert seen["PYTHONPATH"].endswith(":/image/lib")
        assert "/overlays/" in start["imported"]
    stored = [path for path in project.root.parent.rglob("*") if path.is_file() and path.name != "starts.jsonl"]
    assert not [path for path in stored if b"s3cret" in path.read_bytes()]
    warned, cancelled = project.jobs()
    slurm.run("scancel", "--signal=USR2", warned["slurm_id"])
    project.rollcall("cancel", cancelled["id"])
    slurm.hurry([warned["slurm_id"]])

    assert [job["state"] for job in project.jobs("--watch")] == ["succeeded", "cancelled"], project.rollcall("logs")
    assert project.steps(warned["id"]) == [0, 1, 2]
    assert len(project.starts(warned["id"])) == 2
    wait_for(lambda: not slurm.queue(), "an empty queue")
    pids = [start[name] for start in project.starts() for name in ("pid", "child") if name in start]
    assert not any(is_running(pid, slurm.sandbox.proc) for pid in pids)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("apptainer"), reason="needs Apptainer on PATH")
def test_apptainer_starts_a_job_in_its_image_and_passes_its_signals_on(project):
    # The guest's kernel has neither FUSE nor loop devices, so Apptainer unpacks the image for each start.
    project.write("site.sh", "export APPTAINER_NOHTTPS=true APPTAINER_UNSQUASH=true NCCL_FROM_SETUP=yes")
    project.environment |= {"MY_SECRET": "s3cret, $(value)", "NOT_PASSED": "1"}
    runner = SLURM | {"setup": "site.sh", "env": ["MY_SECRET"]}
    script = ["hold=2", "import=from_overlay"]
    project.configure(runner, "apptainer", script=script, variables={"MINE": "'$(id)'"}).rollcall("submit")
    project.await_steps(2)
    (start,), (job,) = project.starts(), project.jobs()
    seen = [start["environment"].get(name) for name in ("FROM_THE_IMAGE", "NCCL_FROM_SETUP", "MY_SECRET", "MINE")]
    assert seen == ["yes", "yes", "s3cret, $(value)", "'$(id)'"]
    assert "NOT_PASSED" not in start["environment"]
    assert "/overlays/" in start["imported"]
    project.site.slurm.run("scancel", "--signal=USR2", job["slurm_id"])
    project.site.slurm.hurry([job["slurm_id"]])
    assert [job["state"] for job in project.jobs("--watch")] == ["succeeded"], project.rollcall("logs")
    assert re.search(r"warnings: \d", logs := project.rollcall("logs")), logs  # the runner has left by itself
    assert project.steps() == [0, 1, 2]


@pytest.mark.long
def test_a_sweep_over_max_submit_drains_though_its_jobs_are_killed(project):
    slurm = project.site.slurm
    SweepProject.configure(
        project, SLURM | {"max-submit": 3, "gpu-request": "gpus-per-node"}, jobs=4, script=["hold=0"]
    )
    assert "holds back 2 jobs" in project.rollcall("submit")
    wait_for(lambda: len(project.starts()) == 2, "the first jobs")
    assert slurm.queue("%r", "--states=PENDING") == ["Dependency"]
    slurm.run("scancel", "--signal=KILL", "--full", *slurm.queue("%i", "--states=RUNNING"))
    wait_for(lambda: len(project.starts()) == 3, "the third job")
    assert [job["state"] for job in project.finish()][2:] == ["succeeded"] * 2
    assert len(project.starts()) == 4
    wait_for(lambda: not slurm.queue(), "an empty queue")
