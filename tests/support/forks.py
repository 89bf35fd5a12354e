"""Runs `python -m MODULE` as a fork of a process that has imported the trainer, which takes ten seconds.

That process has computed nothing, so it is as safe to fork as the runner is when it forks its ranks. All forks share
its hash seed, and what the libraries read from the environment as they were imported.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import warnings
from pathlib import Path

_IMPORTED = ("rollcall_runner.rl.job", "rollcall_runner.sft.job")
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # as the runner sets them
_LONGEST_REQUEST = 2**17
_AT_COLLECTION = dict(os.environ)  # not as the first test to fork has changed it


class Fork:
    """What the tests use of a `Popen` whose stdout and stderr go to one pipe. It starts in the repository."""

    def __init__(self, module, *arguments, variables=()):
        self.args, self.returncode, self._output = [module, *map(str, arguments)], None, b""
        request = json.dumps([self.args, os.environ | _ON_THE_CPU | dict(variables)])
        (reading, writing), (self._news, theirs) = os.pipe(), socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(_server(), [request.encode()], [writing, theirs.fileno()])
        os.close(writing)
        self._pipe = os.fdopen(reading, "rb", buffering=0)
        self.pid = int(self._news.recv(32))

    def poll(self):
        return self._status(timeout=0)

    def communicate(self, timeout=None):
        """`timeout` bounds each silence."""
        while not self._pipe.closed:
            if not select.select([self._pipe], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout, self._output)
            self._output += (more := self._pipe.read(2**16))
            if not more:
                self._pipe.close()
        if self._status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout, self._output)
        return self._output.decode(), None

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _status(self, timeout):
        if self.returncode is None and select.select([self._news], [], [], timeout)[0]:
            with self._news:
                self.returncode = int(self._news.recv(32))
        return self.returncode


def output_of(module, *arguments, variables=()):
    fork = Fork(module, *arguments, variables=variables)
    output, _ = fork.communicate()
    assert fork.returncode == 0, output[-8000:]
    return output


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command, repository = [sys.executable, "-m", __name__], Path(__file__).parents[2]
        server = subprocess.Popen(command, stdin=theirs, cwd=repository, env=_AT_COLLECTION | _ON_THE_CPU)
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def _serve():
    """Returns only in a fork, with its arguments and variables. The server ends when the tests close its socket."""
    signal.signal(signal.SIGCHLD, _reap)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, _LONGEST_REQUEST, 2)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output, news = descriptors
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1)):
        os.dup2(source, target)
        os.close(source)
    os.dup2(1, 2)
    _fork_and_report(news)
    return json.loads(request)


def _reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_and_report(news):
    """Returns in the child. The parent tells the test the child's id, and later its exit status."""
    if not (child := os.fork()):
        os.close(news)
        return
    try:
        os.closerange(1, 3)
        os.write(news, b"%d" % child)
        os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def _main():
    gc.disable()
    warnings.filterwarnings("ignore", module="megatron")
    for name in _IMPORTED:
        importlib.import_module(name)
    gc.freeze()  # or each fork's collector would copy all pages
    gc.enable()
    sys.argv[:], variables = _serve()
    os.environ.clear()
    os.environ.update(variables)
    sys.modules["numpy"].random.seed()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
