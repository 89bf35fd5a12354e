import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from tests.support.project import ENTRY, MASTER

from rollcall.api.starter import EXAMPLES

REPO = Path(__file__).parents[2]


def test_a_new_project_checks_and_plans(project, tmp_path):
    assert project.run("init", str(tmp_path / "new")).status == 0
    new = project.at(tmp_path / "new")
    new.commit()
    assert {finding["rule"] for finding in new.check()} <= {"image-pullable", "fit"}
    assert new.plan("smollm2-bf16-cpu-vllm")[0]["gpus"] == 0
    assert (new.root / new.plan("smollm2-bf16-cpu-vllm")[0]["settings"]["data"]["path"]).is_file()
    assert os.access(new.root / "runners/launch_enroot.sh", os.X_OK)


def test_an_existing_project_keeps_its_files(project):
    project.write(".pre-commit-config.yaml", "repos: []\n")
    outcome = project.run("init")
    assert project.read(MASTER) == ENTRY
    assert len(project.plan()) == 1
    assert project.read(".pre-commit-config.yaml") == "repos: []\n"
    assert "Add this to your .pre-commit-config.yaml" in outcome.out


def test_an_example_is_not_mixed_with_the_users_files(project, tmp_path):
    mine = project.at(tmp_path / "mine")
    mine.write("tools.py", "TOOLS = []")
    for folder, name in ((project, MASTER), (mine, "tools.py")):
        before = sorted(folder.root.rglob("*"))
        outcome = folder.run("init", "--example", "warehouse")
        assert outcome.status == 1 and f"{name} is in the way" in outcome.err
        assert sorted(folder.root.rglob("*")) == before
    mine.write("README.md", "Mine")
    assert [mine.run("init", "--example", "code").status for _ in range(2)] == [0, 0]
    assert (mine.read("README.md"), len(mine.plan())) == ("Mine", 3)


@pytest.mark.slow
def test_a_wheel_carries_what_init_writes(project, tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPO, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    code = "from rollcall.cli.main import main, __file__; print(__file__); main(['init', 'installed'])"
    code += "".join(f"; main(['init', '--example', '{name}', 'installed/{name}'])" for name in EXAMPLES)
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.startswith(str(tmp_path / "site")), done.stderr
    project.run("init", str(tmp_path / "checkout"))
    for name in EXAMPLES:
        assert project.run("init", "--example", name, str(tmp_path / "checkout" / name)).status == 0

    def files(name):
        folder = tmp_path / name
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert files("installed") == files("checkout")
    assert (tmp_path / "site/rollcall/kit/images/overlay-requirements.txt").is_file()
