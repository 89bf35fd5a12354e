"""What `python-tests` pays for, and what the model's code cannot reach."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
from tests.support.rewards import attempt, scorer_for

from rollcall.spec import UserError
from rollcall_runner.tasks.rewards.code_tests import code_of
from rollcall_runner.tasks.rewards.code_tests import tests_of as cases_of
from rollcall_runner.tasks.rewards.final_answer import Reply

needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
RIGHT, WRONG, ASSERT = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return 0\n", "assert add(1, 2) == 3"
CASE = (
    "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)\nunittest.main()"
)


@pytest.fixture(params=[pytest.param("bubblewrap", marks=needs_bwrap), "namespaces"])
def sandbox(request, monkeypatch, tmp_path):
    monkeypatch.delenv("ROLLCALL_BWRAP", raising=False)
    if request.param == "namespaces":
        monkeypatch.setenv("PATH", str(tmp_path))


def scores(folder, *attempts, **arguments):
    with scorer_for(folder, reward="python-tests", reward_args=arguments) as scorer:
        return scorer.score_now(attempts)


@pytest.mark.usefixtures("sandbox")
@pytest.mark.slow
def test_each_form_of_tests_tells_right_from_wrong(tmp_path):
    forms = [
        ["assert add(0, 0) == 0", ASSERT],
        "def check(candidate):\n    assert candidate(1, 2) == 3",
        f"from solution import add\ndef test_sum():\n    {ASSERT}",
        f"class TestAdd:\n    def test_sum(self):\n        {ASSERT}",
        f"if __name__ == '__main__':\n    {ASSERT}",
        CASE,
    ]
    attempts = [attempt(code, tests, entry_point="add") for tests in forms for code in (RIGHT, WRONG)]
    cases = '{"inputs": ["0 0\\n", "1 2\\n"], "outputs": ["0", "3 \\n"]}'
    main = "if __name__ == '__main__':\n    print(add(*map(int, open(0).read().split())))\n    exit()"
    attempts += [attempt(code + main, cases) for code in (RIGHT, WRONG)]
    assert [each.value for each in scores(tmp_path, *attempts)] == [1, 0] * 7


@pytest.mark.usefixtures("sandbox")
@pytest.mark.slow
def test_leaving_early_or_passing_a_limit_earns_nothing(tmp_path):
    codes = ["raise SystemExit(0)", "import os; os._exit(0)", "x = bytearray(300 * 2**20)", "while True: pass"]
    found = scores(tmp_path, *(attempt(RIGHT + code, ASSERT) for code in codes), test_timeout=1, test_memory_mib=200)
    assert [(each.value, each.parts["tests_timed_out"]) for each in found] == [(0, 0), (0, 0), (0, 0), (0, 1)]
    (asleep,) = scores(tmp_path, attempt(f"{RIGHT}import time; time.sleep(99)", ASSERT), test_timeout=0.01)
    (flood,) = scores(tmp_path, attempt("while True: print('x' * 9999)", [{"input": "", "output": "x"}]))
    assert (asleep, flood.value) == ((0, {"tests_timed_out": 1}), 0)


@pytest.mark.usefixtures("sandbox")
@pytest.mark.slow
def test_the_code_gets_no_secret_network_file_or_second_process(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "made-up")
    (library := tmp_path / "lib").mkdir()
    (library / "shown").write_text("text")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library), prepend=os.pathsep)
    with socket.create_server(("127.0.0.1", 0)) as server:
        refused = [
            "os.environ['JUDGE_API_KEY']",
            f"socket.create_connection({server.getsockname()}, 1)",
            f"open({str(tmp_path / 'own.py')!r})",
            *(f"open({path!r}, 'w')" for path in ("/new", "/dev/shm/new", f"{library}/new", f"{library}/shown")),
            f"os.kill({os.getpid()}, 0)",
            "os.chroot('/')",  # which any process with its capabilities could do
            "os.fork()",
            "subprocess.run([sys.executable, '-V'])",
        ]
        tests = "".join(f"try: {each}\nexcept (OSError, KeyError): pass\nelse: assert False\n" for each in refused)
        code = "import os, socket, subprocess, sys, threading, sqlite3\nthreading.Thread(target=int).start()"
        tests += "own = socket.create_server(('127.0.0.1', 0)); socket.create_connection(own.getsockname(), 1)\n"
        tests += f"assert open({str(library / 'shown')!r}).read() == 'text'"
        assert scores(tmp_path, attempt(code, tests))[0].value == 1


def in_container(folder, tests, *options):
    """Runs `tests` in the sandbox, as a user without rights in a container that has no bubblewrap, as enroot's is."""
    words = [shutil.which("bwrap"), "--unshare-user", "--uid", "1000", "--dev-bind", "/", "/", *options]
    variables = os.environ | {"PATH": str(folder), "LD_LIBRARY_PATH": str(folder / "lib"), "ROLLCALL_BWRAP": ""}
    script = (
        "import asyncio, sys; from rollcall_runner.tasks.rewards.sandbox import Limits, run_python\n"
        "print(asyncio.run(run_python('', sys.argv[1], '', Limits(10, 1024))).finished)"
    )
    return subprocess.run([*words, sys.executable, "-c", script, tests], env=variables, capture_output=True, text=True)


@needs_bwrap
@pytest.mark.slow
def test_in_a_container_the_mounts_among_the_libraries_are_shown_read_only(tmp_path):
    (place := tmp_path / "lib/a driver").mkdir(parents=True)
    (source := tmp_path / "driver").mkdir()
    (source / "shown").touch()
    tests = (
        f"import errno, os\nassert os.listdir({str(place)!r}) == ['shown']\n"
        f"try: os.remove({str(place / 'shown')!r})\nexcept OSError as error: assert error.errno == errno.EROFS"
    )
    done = in_container(tmp_path, tests, "--tmpfs", place / "covered", "--bind", source, place)
    assert (done.stdout, (source / "shown").exists()) == ("True\n", True), done.stderr


@needs_bwrap
@pytest.mark.slow
def test_where_namespaces_are_refused_no_code_runs(tmp_path):
    done = in_container(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')", "--disable-userns")
    assert "unshare: " in done.stderr and "Allow unprivileged user namespaces" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_without_a_sandbox_the_job_is_refused_with_the_reason(tmp_path, monkeypatch):
    failing = tmp_path / "failing"
    failing.write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    failing.chmod(0o755)
    monkeypatch.setenv("ROLLCALL_BWRAP", str(tmp_path / "absent"))
    with pytest.raises(UserError, match=r"absent.*If ROLLCALL_BWRAP is set, correct or unset it"):
        scores(tmp_path)
    monkeypatch.setenv("ROLLCALL_BWRAP", str(failing))
    with pytest.raises(UserError, match=r"No permissions to create new namespace.*Allow unprivileged user namespaces"):
        scores(tmp_path)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("42", "asserts nothing"),
        ("assert add(1,", "is not Python"),
        ("def check(candidate):\n    assert candidate()", "nothing calls its `check`"),
        ("def test_it(fixture):\n    assert fixture", "nothing calls its `test_it`"),
        ({"inputs": ["1"], "outputs": []}, "not as many outputs"),
        ({"inputs": [], "outputs": []}, "no tests"),
        ({"inputs": [[1]], "outputs": [[1]], "fn_name": "f"}, "fn_name"),
    ],
)
def test_tests_that_cannot_judge_are_refused(answer, cause):
    with pytest.raises(UserError, match=f"data.jsonl:7: .*{cause}"):
        cases_of(attempt("", answer).problem)


def test_which_code_is_run():
    text = (
        f"<think>```python\n{WRONG}```</think>So:\n```Python\n{RIGHT}```\nAs in\n```\nadd(1, 2)\n```\n```text\n3\n```"
    )
    assert [code_of(Reply(text), must_define) for must_define in (True, False)] == [RIGHT, "add(1, 2)\n"]
    assert code_of(Reply(f"```python\n{RIGHT}", truncated=True), True) == code_of(Reply(f"<think>{RIGHT}"), True) == ""
