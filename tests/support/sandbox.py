"""PID, mount, network, IPC and host-name namespaces for Slurm and enroot, inside the tests' qemu guest.

Whatever is started inside ends with the sandbox, can signal nothing outside it, and reaches no network and no cgroup.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.support.guest import in_guest

_NAMESPACES = ["--pid", "--mount", "--net", "--ipc", "--uts"]
_SET_UP = """
set -e
PATH=$PATH:/usr/sbin:/sbin
[ ! -d /sys/fs/cgroup ] || mount -t tmpfs -o ro none /sys/fs/cgroup
mount -t tmpfs none /run
echo localhost > /proc/sys/kernel/hostname
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo thinks that there is no IPv4
echo ready
read -r _ || true  # as process 1, this shell reaps orphans until the test closes its input, or dies
"""


class Sandbox:
    def __init__(self):
        if not in_guest():
            raise RuntimeError("Slurm and enroot run only inside the qemu guest of tests.support.guest")
        command = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "--propagation", "private"]
        self._holder = subprocess.Popen(
            [*command, "bash", "-c", _SET_UP], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"ready\n", "the sandbox could not be set up"
        self._spaces = f"/proc/{self._holder.pid}/ns"
        joined = {"pid": "pid_for_children", "mount": "mnt", "net": "net", "ipc": "ipc", "uts": "uts"}
        self.prefix = ["nsenter", *(f"--{option}={self._spaces}/{name}" for option, name in joined.items())]
        self.proc = Path(f"/proc/{self._holder.pid}/root/proc")
        self._started = []

    def run(self, *command, **options):
        done = subprocess.run(
            [*self.prefix, *map(str, command)], capture_output=True, text=True, timeout=3000, **options
        )
        assert done.returncode == 0, f"{command}: exit status {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout

    def start(self, *command, log, **options):
        with log.open("ab") as output:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._started.append(subprocess.Popen([*self.prefix, *map(str, command)], **pipes, **options))

    @contextlib.contextmanager
    def network(self):
        """This thread, and what it starts meanwhile, is on the sandbox's loopback."""
        with Path("/proc/thread-self/ns/net").open() as outside, Path(self._spaces, "net").open() as inside:
            os.setns(inside, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(outside, os.CLONE_NEWNET)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._holder.communicate(timeout=60)
        for process in self._started:
            process.wait(60)
