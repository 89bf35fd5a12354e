import signal
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, ctypes, time
from rollcall_runner.runtime import interrupts
interrupts._EXIT_HOOKS_S = 1
atexit.register({hook}, 600)
interrupts.exit_soon(75)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "status"), [("time.sleep", 75), ("ctypes.PyDLL(None).sleep", -signal.SIGALRM)], ids=["free", "locking"]
)
def test_an_exit_hook_that_hangs_does_not_keep_the_runner_alive(hook, status):
    assert subprocess.run([sys.executable, "-c", SCRIPT.format(hook=hook)], timeout=60).returncode == status
