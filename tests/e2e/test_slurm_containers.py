"""Jobs in containers: a real registry and Slurm, and the real enroot where it is on PATH, or else the stand-in.

ROLLCALL_TEST_PYXIS names a spank_pyxis.so built for the tests' Slurm; with it and the real enroot, pyxis is tested too.
"""

import json
import os
import platform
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
# Notes each call, and lets a test put a fault of its own before an import.
WRAPPER = """#!/bin/sh
if [ "$ENROOT_TEST" ]; then
    echo "$*" >> "$ENROOT_TEST/calls"
    [ "$1" != import ] || [ ! -e "$ENROOT_TEST/fault" ] || . "$ENROOT_TEST/fault"
fi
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
        self.site, self.fault, self.images = site, folder / "fault", self.runs / ".cache/images"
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
def test_eight_jobs_share_one_import_and_one_overlay(project):
    project.write("runners/launch_enroot.sh", (REPOSITORY / "runners/launch_enroot.sh").read_text())
    project.fault.write_text('while [ -e "$ENROOT_TEST/fault" ]; do sleep 0.1; done')
    project.environment |= {"MY_SECRET": "s3cret $(value)", "NOT_PASSED": "1"}
    project.configure(LOCAL | {"max-parallel": 8, "env": ["MY_SECRET"]}, jobs=8, script=["import=from_overlay"])
    project.rollcall("submit")
    project.write("runners/launch_enroot.sh", "exit 1")
    wait_for(lambda: [job["reason"] for job in project.jobs()] == ["importing the image"] * 8, "eight launchers")
    project.fault.unlink()

    assert [job["state"] for job in project.finish()] == ["succeeded"] * 8
    assert len(project.calls("import")) == 1
    assert ["pip install" in call for call in project.calls("start")] == [True] + [False] * 8
    for start in project.starts():
        assert "/overlays/" in start["imported"]
        assert "/snapshots/" in start["code"]
        assert start["environment"]["FROM_THE_IMAGE"] == "yes"
        assert start["environment"]["PYTHONPATH"].endswith(":/image/lib")
        assert start["environment"]["MY_SECRET"] == "s3cret $(value)"
        assert "NOT_PASSED" not in start["environment"]
    stored = [path for path in project.root.parent.rglob("*") if path.is_file() and path.name != "starts.jsonl"]
    assert not [path for path in stored if b"s3cret" in path.read_bytes()]


@pytest.mark.long
def test_a_failed_or_killed_import_starts_nothing_and_blocks_nothing(project):
    project.fault.write_text('echo half > "$SQUASH_FILE"; echo "tar: No space left on device" >&2; exit 1')
    output = project.configure(LOCAL).rollcall("run", status=1)
    assert all(words in output for words in ("failed (import)", "No space left on device", "ENROOT_TEMP_PATH"))

    project.fault.write_text('echo half > "$SQUASH_FILE"; kill -KILL $(cut -d" " -f4 /proc/$PPID/stat); exit 1')
    assert "was lost" in project.rollcall("run", status=1)
    assert list(project.images.glob("*.partial"))
    assert not project.calls("start")

    project.fault.unlink()
    project.rollcall("run")
    assert not list(project.images.glob("*.partial"))


@pytest.mark.long
def test_a_container_that_cannot_start_is_not_blamed_on_the_overlay(project):
    output = project.configure(LOCAL | {"mounts": ["/nonesuch"]}).rollcall("run", status=1)
    assert "failed (launch)" in output
    assert "/nonesuch" in output


@pytest.mark.long
def test_images_are_imported_ahead_listed_and_pruned(project):
    project.write("images/overlay-requirements.txt", project.site.lock[:-9] + "0" * 8)
    assert "DO NOT MATCH THE HASHES" in project.configure(LOCAL).rollcall("images", "import", status=1)
    for comment in ("# old\n", "# new\n"):
        project.write("images/overlay-requirements.txt", comment + project.site.lock)
        project.rollcall("images", "import")
    assert len(project.calls("import")) == 1

    def listed():
        return sorted((item["kind"], item["used"]) for item in json.loads(project.rollcall("images", "list", "--json")))

    assert listed() == [("image", True), ("overlay", False), ("overlay", True)]
    project.rollcall("images", "prune")
    assert listed() == [("image", True), ("overlay", True)]

    project.configure(SLURM | {"partition": "closed"}).rollcall("submit")
    project.write("configs/runners.yaml", {"runners": {"site": LOCAL}})
    assert "Nothing to prune" in project.rollcall("images", "prune")
    project.rollcall("cancel")
    project.rollcall("images", "prune")
    assert listed() == []


@pytest.mark.parametrize("launcher", ["enroot", "pyxis"])
def test_slurm_jobs_start_in_the_imported_image_and_get_their_signals(project, launcher):
    if launcher == "pyxis" and not (PYXIS and shutil.which("enroot")):
        pytest.skip("needs the real enroot, and ROLLCALL_TEST_PYXIS")
    slurm = project.site.slurm
    # pyxis runs the job as a step of its own, whose orphans only Slurm's cgroups could find.
    script = ["hold=2", "leave-child"] if launcher == "enroot" else ["hold=2"]
    project.configure(SLURM | {"import-partition": "cpu"}, launcher, jobs=2, script=script).rollcall("submit")
    project.await_steps(4)
    (call,) = project.calls("import")
    assert call.endswith(f" docker://{project.site.host}#test/image:{project.site.digest}")
    logs = [log.read_text() for log in project.runs.glob("*/logs/job.log")]
    assert len(logs) == 2 and "importing" not in "".join(logs), "the job without GPUs should have done it"
    assert {start["environment"]["CUDA_VISIBLE_DEVICES"] for start in project.starts()} <= {"0", "1"}
    assert {start["environment"]["FROM_THE_IMAGE"] for start in project.starts()} == {"yes"}
    warned, cancelled = project.jobs()
    slurm.run("scancel", "--signal=USR2", warned["slurm_id"])
    project.rollcall("cancel", cancelled["id"])
    slurm.hurry([warned["slurm_id"]])

    assert [job["state"] for job in project.jobs("--watch")] == ["succeeded", "cancelled"]
    assert project.steps(warned["id"]) == [0, 1, 2]
    assert len(project.starts(warned["id"])) == 2
    wait_for(lambda: not slurm.queue(), "an empty queue")
    pids = [start[name] for start in project.starts() for name in ("pid", "child") if name in start]
    assert not any(is_running(pid, slurm.sandbox.proc) for pid in pids)
