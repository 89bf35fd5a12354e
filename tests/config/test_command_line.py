import subprocess
import sys

import pytest

from rollcall.cli.main import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(project, command):
    outcome = project.run(command, "--help")
    assert (outcome.status, f"rollcall {command}" in outcome.out) == (0, True)


@pytest.mark.parametrize("arguments", [["plann"], ["plan", "--where", "tp"], ["check", "--select", "topolgy"]])
def test_wrong_usage_exits_2(project, arguments):
    assert project.run(*arguments).status == 2


def test_the_root_is_found_from_a_folder_below_or_given_anywhere(project, monkeypatch):
    assert main(["plan", "-C", str(project.root)]) == 0
    monkeypatch.chdir(project.root / "configs")
    assert main(["plan"]) == 0


def test_no_project_says_how_to_get_one(project, tmp_path):
    outcome = project.at(tmp_path).run("plan")
    assert (outcome.status, "rollcall init" in outcome.err) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"yaml", "jsonschema_rs"}), (["plan"], {"subprocess"}), (["check"], {"tree_sitter"})],
)
def test_commands_import_only_what_they_need(project, arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "rollcall", *arguments]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & (unwanted | {"httpx", "torch", "submitit", "rich"})
