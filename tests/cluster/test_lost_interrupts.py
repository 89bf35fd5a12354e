"""A signal that arrives inside a finaliser, as the end of each import has one, must still stop the program."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, signal, sys, time, weakref
signal.signal(signal.SIGINT, signal.default_int_handler)

def command(_=None):
    try:
        weakref.finalize(set(), {in_finaliser})
        time.sleep(0)
        print("went on")
    finally:
        print("cleaned up")
    return 0

{start}
"""
AS_COMMAND = """
import types
from rollcall.cli import main, parser
parser.parse = lambda _: types.SimpleNamespace(run_command=command)
sys.exit(main.main())
"""
AS_RUNNER = "from rollcall_runner.runtime.interrupts import exit_on_termination\nexit_on_termination()\n"


def run(start, in_finaliser):
    program = PROGRAM.format(start=start, in_finaliser=in_finaliser)
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("start", "name", "status"), [(AS_COMMAND, "INT", 130), (AS_RUNNER + "command()", "TERM", 143)]
)
def test_a_signal_in_a_finaliser_stops_the_program(start, name, status):
    done = run(start, f"signal.raise_signal, signal.SIG{name}")
    assert (done.returncode, done.stdout, done.stderr) == (status, "cleaned up\n", "")


def test_a_finalisers_own_error_is_only_printed():
    done = run(AS_COMMAND, "int, 'x'")
    assert (done.returncode, done.stdout) == (0, "went on\ncleaned up\n") and "ValueError" in done.stderr


def test_an_exit_hook_that_is_stopped_leaves_the_others_to_run():
    hooks = "atexit.register(command)\natexit.register(signal.raise_signal, signal.SIGTERM)"
    assert run(AS_RUNNER + hooks, "int").stdout == "went on\ncleaned up\n"
