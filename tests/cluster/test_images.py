"""Importing, sharing and pruning images, with a real registry and a site's own launcher that starts no container."""

import dataclasses
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.hub import scripted_server
from tests.support.images import overlay_wheel
from tests.support.jobs import run_folder, small_job
from tests.support.models import tiny_model
from tests.support.registry import running_registry
from tests.support.sweeps import LOCAL, SweepProject, wait_for

pytestmark = pytest.mark.slow
REVISION = "1" * 40
# A test may put a fault of its own before the import.
LAUNCHER = """
echo "$*" >> "$LAUNCHER_TEST/calls"
if [ "$1" = import ]; then
    [ ! -e "$LAUNCHER_TEST/fault" ] || . "$LAUNCHER_TEST/fault"
    echo "$IMAGE" > "$SQUASH_FILE"
else
    shift && grep -qxF "$IMAGE" "$SQUASH_FILE" && exec "$@"
fi
"""


class ImageProject(SweepProject):
    def __init__(self, folder, registry, scripted=True):
        environment = {"LAUNCHER_TEST": str(folder), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder / "wheels")}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        super().__init__(folder / "project", environment=environment, scripted=scripted)
        self.fault, self.images, self.lock = (
            folder / "fault",
            self.runs / ".cache/images",
            overlay_wheel(folder / "wheels"),
        )
        self._image = f"{registry.host}/test/image:1"
        registry.push("test/image:1", {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()])
        self.write("configs/policy.yaml", {"registries": [registry.host]})
        self.write("images/overlay-requirements.txt", self.lock)
        self.write("mine.sh", LAUNCHER)

    def configure(self, runner=LOCAL, **settings):
        runner = runner | {"launcher": "mine.sh", "arch": platform.machine()}
        return super().configure(runner, image=self._image, **settings)

    def calls(self, command):
        return [line for line in (self.root.parent / "calls").read_text().splitlines() if line.startswith(command)]


@pytest.fixture
def project(tmp_path, registry):
    project = ImageProject(tmp_path, registry)
    yield project
    project.clean_up()


def test_eight_jobs_share_one_import_and_one_overlay(project):
    project.fault.write_text('while [ -e "$LAUNCHER_TEST/fault" ]; do sleep 0.1; done')
    project.configure(LOCAL | {"max-parallel": 8}, jobs=8, script=["import=from_overlay"])
    project.rollcall("submit")
    project.write("mine.sh", "exit 1")
    wait_for(lambda: [job["reason"] for job in project.jobs()] == ["importing the image"] * 8, "eight launchers")
    project.fault.unlink()

    assert [job["state"] for job in project.finish()] == ["succeeded"] * 8
    assert len(project.calls("import")) == 1
    assert ["pip install" in call for call in project.calls("start")] == [True] + [False] * 8
    for start in project.starts():
        assert "/overlays/" in start["imported"] and "/site-packages/" in start["imported"]
        assert "/snapshots/" in start["code"]


def test_a_failed_or_killed_import_starts_nothing_and_blocks_nothing(project):
    project.fault.write_text('echo half > "$SQUASH_FILE"; echo "tar: No space left on device" >&2; exit 1')
    output = project.configure().rollcall("run", status=1)
    assert all(words in output for words in ("failed (import)", "No space left on device", "ENROOT_TEMP_PATH"))

    project.fault.write_text('echo half > "$SQUASH_FILE"; kill -KILL $PPID; exit 1')  # its supervisor
    assert "was lost" in project.rollcall("run", status=1)
    assert list(project.images.glob("*.partial"))
    assert not project.calls("start")

    project.fault.unlink()
    project.rollcall("run")
    assert not list(project.images.glob("*.partial"))


def test_images_are_imported_ahead_listed_and_pruned(project):
    project.write("images/overlay-requirements.txt", project.lock[:-9] + "0" * 8)
    assert "DO NOT MATCH THE HASHES" in project.configure().rollcall("images", "import", status=1)
    for comment in ("# old\n", "# new\n"):
        project.write("images/overlay-requirements.txt", comment + project.lock)
        project.rollcall("images", "import")
    assert len(project.calls("import")) == 1

    def listed():
        return sorted((item["kind"], item["used"]) for item in json.loads(project.rollcall("images", "list", "--json")))

    assert listed() == [("image", True), ("overlay", False), ("overlay", True)]
    project.rollcall("images", "prune")
    assert listed() == [("image", True), ("overlay", True)]

    project.configure(script=["hold=0"]).rollcall("submit")
    project.write("configs/runners.yaml", {"runners": {"site": LOCAL}})
    assert "Nothing to prune" in project.rollcall("images", "prune")
    project.rollcall("cancel")
    project.rollcall("images", "prune")
    assert listed() == []


def hub_with_a_model(tmp_path):
    files = {file.name: file.read_bytes() for file in tiny_model(tmp_path / "tiny").iterdir()}

    def respond(request):
        if "Authorization" in request.headers:  # the only token here has expired
            return 401, {}, b""
        if "/tree/" in request.path:
            return 200, {}, [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
        if request.path.startswith("/api/"):
            return 200, {}, {"id": "org/tiny", "sha": REVISION, "siblings": [{"rfilename": name} for name in files]}
        if (content := files.get(request.path.rpartition("/")[2])) is None:
            return 404, {}, b""
        return 200, {"X-Repo-Commit": REVISION, "ETag": hashlib.sha256(content).hexdigest()}, content

    return files, respond


def test_a_model_is_downloaded_ahead_for_a_node_without_internet(tmp_path, registry):
    files, respond = hub_with_a_model(tmp_path)
    project = ImageProject(tmp_path, registry, scripted=False).configure(model="org/tiny", max_response_len=8)
    with scripted_server(respond) as hub:
        project.environment |= {"HF_ENDPOINT": f"http://{hub.host}", "HF_HUB_OFFLINE": "0"}
        project.environment["HF_TOKEN"] = "expired"
        tokenizer = {name: files.pop(name) for name in ("tokenizer.json", "tokenizer_config.json")}
        assert "has no tokenizer" in project.rollcall("images", "import", "--with-inputs", status=1)
        shutil.rmtree(tmp_path / "hf")
        files.update(tokenizer)
        project.rollcall("images", "import", "--with-inputs")
        master = json.loads((project.root / "configs/test-master.yaml").read_text())
        serving = {"isl": 8, "osl": 8, "search-space": [{"tp": 1, "conc-list": [1]}]}  # it has no data
        master["tiny-bf16-site-vllm"]["scenarios"] = {"fixed-seq-len": [serving]}
        project.write("configs/test-master.yaml", master)
        assert "org/tiny\n  downloading" in project.rollcall("images", "import", "--with-inputs")
    assert "rollcall_runner.prefetch" in project.calls("start")[-1]

    spec = dataclasses.replace(small_job(tmp_path / "job", "org/tiny"), model_revision=REVISION)
    offline = [sys.executable, "-m", "rollcall_runner.prefetch", run_folder(tmp_path / "run", spec).spec]
    subprocess.run(offline, env=project.environment | {"HF_HUB_OFFLINE": "1"}, check=True)


@pytest.mark.long
def test_once_the_registry_and_the_hub_are_gone_a_job_still_gets_to_its_report(tmp_path):
    small = {"prompts_per_step": 1, "samples_per_prompt": 2, "max_prompt_len": 64, "max_response_len": 8}
    with running_registry(tmp_path) as registry, scripted_server(hub_with_a_model(tmp_path)[1]) as hub:
        project = ImageProject(tmp_path, registry, scripted=False)
        runner = LOCAL | {"variables": {"HF_HUB_OFFLINE": 1}}
        project.configure(runner, model="org/tiny", rollout={"engine": "embedded"}, **small)
        project.environment |= {"HF_ENDPOINT": f"http://{hub.host}", "HF_HUB_OFFLINE": "0"}
        project.rollcall("images", "import", "--with-inputs")
    shutil.rmtree(tmp_path / "wheels")
    assert "step 3/3" in project.rollcall("run", "--offline", patience_s=600)
    project.rollcall("report")
    assert list(project.root.rglob("*.html"))
