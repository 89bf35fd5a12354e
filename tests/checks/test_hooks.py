"""Real commits, through the real pre-commit."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from tests.support.project import MASTER

REPO = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

pytestmark = pytest.mark.slow


@pytest.fixture
def pre_commit(project, tmp_path, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))

    def run(*arguments):
        subprocess.run([sys.executable, "-m", "pre_commit", *arguments], cwd=project.root, check=True)

    return run


def commits_only_with_a_changelog_entry(project):
    def commit():
        done = subprocess.run(["git", "commit", "-m", "edit"], cwd=project.root, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    project.edit("steps: 24", "steps: 25")
    project.git("add", MASTER)
    assert project.run("changelog", "add", "-m", "More steps").status == 0
    status, output = commit()
    assert (status, "blocking [changelog]" in output) == (1, True), output
    project.git("add", "perf-changelog.yaml")
    status, output = commit()
    assert (status, "`pr-link` is still TBD" in output) == (0, True), output


def test_the_published_hook_installs_from_a_git_url(project, pre_commit, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_COMPILE", "0")  # the hook imports few of the files that pip installs for it
    kit = project.at(tmp_path / "kit")
    for folder in ("deploy", "runners", "kernels", "configs", "images", "examples"):
        shutil.copytree(REPO / folder, kit.root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".pre-commit-hooks.yaml", *(p.name for p in REPO.glob("LICENSE*"))):
        shutil.copy(REPO / name, kit.root)
    kit.commit()
    revision = kit.git("rev-parse", "HEAD").strip()
    hook = f"repos: [{{repo: '{kit.root.as_uri()}', rev: '{revision}', hooks: [{{id: rollcall-check}}]}}]"
    project.write(".pre-commit-config.yaml", hook)
    project.commit()
    pre_commit("install", "--install-hooks")
    commits_only_with_a_changelog_entry(project)


def test_the_hook_that_init_writes_works_in_a_worktree_outside_our_environment(
    project, pre_commit, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", os.defpath)  # as in an editor, or a shell where the environment is not active
    project.run("init")
    project.commit()
    pre_commit("install")
    project.git("worktree", "add", "-b", "work", tmp_path / "tree")
    commits_only_with_a_changelog_entry(project.at(tmp_path / "tree"))


def test_the_hook_that_init_writes_finds_a_project_below_the_top(project, pre_commit, tmp_path):
    project.run("init")
    project.write("../.gitignore", "/pre-commit/\n")
    project.at(tmp_path).commit()
    pre_commit("install")
    commits_only_with_a_changelog_entry(project)


def test_this_repositorys_own_config_is_valid(pre_commit):
    pre_commit("validate-config", REPO / ".pre-commit-config.yaml")


@pytest.mark.parametrize("base", ["HEAD~1", "0" * 40])
def test_the_workflows_step_annotates_and_fails(project, tmp_path, base):
    project.commit()
    project.edit("steps: 24", "steps: 25")
    project.commit()
    step = yaml.safe_load((REPO / ".github/workflows/configs.yaml").read_text())["jobs"]["check"]["steps"][-1]["run"]
    environment = os.environ | {"PATH": PATH, "BASE": base, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    done = subprocess.run(["bash", "-ec", step], cwd=project.root, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith(f"::error file={MASTER},line=1,")) == (1, True)
    summary = (tmp_path / "summary").read_text()
    assert "Blocking: `changelog`" in summary
    assert ("| invalidated | `steps: 24 -> 25` |" in summary) == (base == "HEAD~1")


def test_the_workflows_actions_run_on_node_24():
    first_on_node_24 = {"actions/checkout": 5, "actions/setup-python": 6}
    used = re.findall(r"uses: (\S+)@v(\d+)", (REPO / ".github/workflows/configs.yaml").read_text())
    assert {name: int(version) >= first_on_node_24[name] for name, version in used} == dict.fromkeys(
        first_on_node_24, True
    )
