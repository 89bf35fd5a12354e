import signal

import pytest

from rollcall.cluster.node.causes import explain_exit
from rollcall.spec import RunFolder


@pytest.mark.parametrize(
    ("number", "name"), [(signal.SIGSEGV, "SIGSEGV"), (signal.SIGRTMIN + 3, f"signal {signal.SIGRTMIN + 3}")]
)
def test_a_runner_killed_by_any_signal_gets_a_cause(tmp_path, number, name):
    assert explain_exit(RunFolder(tmp_path), -number, "").message == f"The runner was killed by {name}."
