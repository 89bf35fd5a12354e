"""Rollcall installed as a user gets it, into a new environment that knows nothing of the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
REPO = Path(__file__).parents[2]
DEMO = "smollm2-bf16-cpu-vllm"


class Installed:
    def __init__(self, folder):
        self.folder, self.project = folder, folder / "project"
        hidden = ("PYTHONPATH", "HF_HUB_OFFLINE")  # these tests alone are online: for packages, and the demo's model
        self.environment = {name: value for name, value in os.environ.items() if name not in hidden}
        self._uv("venv", "--python", sys.executable, folder / "venv")

    def install(self, requirement):
        self._uv("pip", "install", "--python", self.folder / "venv", "-c", REPO / "requirements/train.txt", requirement)
        self._lend_bytecode()

    def rollcall(self, *arguments, status=0):
        command = [self.folder / "venv/bin/rollcall", "-C", self.project, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr * bool(status)

    def starts_a_project(self):
        self.rollcall("init")
        self.rollcall("check", "--offline")
        assert json.loads(self.rollcall("plan", DEMO, "--json"))[0]["settings"]["steps"] == 16
        assert "--gres=gpu:1" in self.rollcall("submit", "qwen3-bf16-h100-vllm", "--dry-run", "--offline")

    def trains_the_demo(self):
        assert "succeeded" in self.rollcall("run", DEMO, "--set", "steps=2")

    def _lend_bytecode(self):
        """Compiling torch takes longer than the job. Python ignores bytecode whose source has another size or date."""
        ours, (theirs,) = Path(sysconfig.get_path("purelib")), self.folder.glob("venv/lib/*/site-packages")
        for compiled in ours.glob("**/__pycache__/*.pyc"):
            link = theirs / compiled.relative_to(ours)
            if link.parents[1].is_dir() and not link.exists():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(compiled)

    def _uv(self, *arguments):
        subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], env=self.environment, check=True)


def test_from_a_wheel_to_a_trained_model_and_its_report(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPO, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    user = Installed(tmp_path)
    user.install(wheel)
    user.starts_a_project()
    assert list(tmp_path.glob("venv/lib/*/site-packages/rollcall-*.dist-info/licenses/LICENSE"))
    assert "lacks torch. Install Rollcall's `train` extra" in user.rollcall("run", DEMO, "--offline", status=1)

    user.install(f"{wheel}[train]")
    user.trains_the_demo()
    assert Path(user.rollcall("report").rpartition("Report: ")[2].strip()).is_file()
    (manifest,) = user.project.glob("runs/*/manifest.json")
    assert json.loads(manifest.read_text())["command"][0].startswith(str(tmp_path))


@pytest.mark.skipif(not (REPO / ".git").exists(), reason="this is no clone")
@pytest.mark.long  # the published hook's test installs from a git URL too
def test_from_a_git_url(tmp_path):
    user = Installed(tmp_path)
    user.install(f"rollcall[train] @ git+{REPO.as_uri()}")
    user.starts_a_project()
    user.trains_the_demo()
