import subprocess
import sys

import pytest

from rollcall.cli.main import main
from rollcall.cli.parser import COMMANDS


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


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["signal", "argparse", "rollcall.api.following", "exit"])
def test_ctrl_c_while_the_command_starts_or_ends_exits_130_quietly(project, moment):
    code = f"""if True:
        import _signal, atexit, os, sys
        _signal.signal(2, _signal.default_int_handler)
        press = lambda: os.kill(os.getpid(), 2)
        sys.addaudithook(lambda event, its: event == "import" and its[0] == {moment!r} and press())
        atexit.register(press if {moment!r} == "exit" else int)
        from rollcall.cli.main import main
        sys.exit(main())"""
    command = [sys.executable, "-c", code, "status", "--help"]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
