"""Each page's `rollcall` commands, run by Bash in their order.

In the project that `init` writes, all runners are made local and the scripted runner does the jobs, so that they end in
seconds. The first project has the real trainer, on a tiny model.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.manual import PAGES, REPO, blocks
from tests.support.models import tiny_model
from tests.support.sweeps import SweepProject

pytestmark = pytest.mark.slow
FIRST_PROJECT, INFERENCEX = REPO / "docs/first-project.md", REPO / "docs/inferencex.md"
LOCAL = {"executor": "local", "launcher": "none", "gpus-per-node": 8}
AUTHORSHIP = [f"GIT_{who}_{field}" for who in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")]
# The last line of each command that ends with a verdict, where that is inconclusive.
NO_VERDICT = {"rollcall compare ": "INCONCLUSIVE: ", "rollcall run ": r"The gate of \S+ says inconclusive: "}


def commands(page):
    """Returns the commands of a line one by one, so that a verdict's exit status hides none that follows it."""
    lines = [line for block in blocks("sh", "console", pages=[page]) for line in block.text.splitlines()]
    lines = [line.removeprefix("$ ") for line in lines if line.removeprefix("$ ").startswith("rollcall ")]
    return [command for line in lines for command in re.split(r"(?: &&|;) +(?=rollcall )", line.partition("  #")[0])]


def expected_status(command, output):
    """The scripted runner's metrics are too few for any gate, and a command that ends with that verdict exits 1."""
    last = output.rstrip().rpartition("\n")[2]
    return int(any(command.startswith(start) and re.match(verdict, last) for start, verdict in NO_VERDICT.items()))


def bash(script, project, folder):
    path = f"{Path(sys.executable).parent}:{project.environment['PATH']}"
    own = {"PATH": path, "PRE_COMMIT_HOME": str(project.root.parent / "hooks"), "GIT_CONFIG_GLOBAL": "/dev/null"}
    environment = project.environment | own | dict.fromkeys(AUTHORSHIP, "test@example.invalid")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, text=True, timeout=400, **pipes)
    assert done.returncode == expected_status(script, done.stdout), f"{script}:\n{done.stdout}"
    assert not re.search(r"Traceback|^rollcall: | failed \(", done.stdout, re.MULTILINE), f"{script}:\n{done.stdout}"
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page not in (FIRST_PROJECT, INFERENCEX)], ids=lambda p: p.name
)
def test_a_pages_commands(tmp_path, page):
    project = SweepProject(tmp_path / "project")
    project.rollcall("init")
    project.write("configs/runners.yaml", {"runners": dict.fromkeys(("cpu", "gpu", "h100", "mi300x"), LOCAL)})
    bash("git init -q; git add .; git commit -qm init", project, project.root)
    try:
        for command in commands(page):
            bash(command, project, project.root)
    finally:
        project.clean_up()


def test_in_a_checkout_of_inferencex(tmp_path):
    if not (theirs := REPO.parent / "shared/data/inferencex").is_dir():
        pytest.skip("InferenceX's files are not beside the repository")
    project = SweepProject(tmp_path / "project")
    shutil.copytree(theirs, project.root, dirs_exist_ok=True)
    for command in commands(INFERENCEX):
        bash(command, project, project.root)


def test_the_first_project(tmp_path):
    shell, folder = SweepProject(tmp_path / "shell", scripted=False), tmp_path / "capitals"
    start, rest = (block.text for block in blocks("sh", pages=[FIRST_PROJECT]))
    bash(start, shell, tmp_path)
    model = tiny_model(tmp_path / "model")
    for block in blocks("csv", "python", "yaml", pages=[FIRST_PROJECT]):
        name, _, content = block.text.removeprefix("# ").partition("\n")
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))
    output = bash(rest, shell, folder)
    assert re.search(r"rollcall check\.+Passed", output) and "Cancelled 2 jobs" in output
    assert output.count("2 held-out prompts, before and after 4 steps") == 2
    assert [json.loads(path.read_text())["status"] for path in folder.glob("runs/*/result.json")] == ["succeeded"] * 2
    assert len(list(folder.glob("runs/*/checkpoints/hf/model.safetensors"))) == 2
    assert (tmp_path / "brief/model.safetensors").exists()
