"""A local queue is known by its command line, which Linux shows as empty while the process is in `exec`."""

import os
import subprocess

import psutil

from rollcall.cluster.host.processes import running_arguments


def test_a_process_in_exec_is_not_taken_for_gone(monkeypatch):
    looks = iter([[], [], ["python", "its batch"]])
    monkeypatch.setattr(psutil, "pids", lambda: [os.getpid()])
    monkeypatch.setattr(psutil.Process, "cmdline", lambda process: next(looks))
    assert running_arguments() == {"python", "its batch"}


def test_a_process_that_has_ended_is_not_waited_for(monkeypatch):
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        monkeypatch.setattr(psutil, "pids", lambda: [child.pid])
        monkeypatch.setattr("time.sleep", None)
        assert running_arguments() == set()
