"""`python -m tests.support.guest COMMAND...`: runs a command in the qemu guest that .ci/install-guest unpacks.

Slurm's daemons and enroot's mounts need root, so they get a kernel of their own. The guest is emulated and has no
network device. It sees the host's files read-only, and what it writes is gone when it ends, but for EXCHANGE.
"""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollcall.cluster.host.tails import LineReader, tail

REPOSITORY = Path(__file__).parents[2]
INSTALLED = REPOSITORY / ".tools" / "guest"
EXCHANGE = Path("/guest/exchange")
_WORD = "rollcall.guest=1"
_KERNEL_OPTIONS = f"console=ttyS0 quiet panic=-1 mitigations=off norandmaps tsc=reliable init_on_alloc=0 {_WORD}"
_PASSED = ("PATH", "PYTHONPATH", "HOME", "ROLLCALL_TEST_")
_PR_SET_PDEATHSIG = 1
# Compiling these under emulation would take minutes, and the guest cannot keep the bytecode.
_WARM_UP = """
import compileall, importlib, sys
for folder in ("deploy", "runners", "kernels", "tests/support"):
    compileall.compile_dir(folder, quiet=2)
for name in sys.argv[1:]:
    importlib.import_module(name)
"""
_ALWAYS_USED = (
    "pytest",
    "httpx",
    "submitit",
    "rollcall.cli.submit",
    "rollcall.evidence.gates.judge",
    "pip._internal.commands.install",
)


def in_guest():
    """The word is on the kernel's command line, which no variable or stray file can put there."""
    return _WORD in Path("/proc/cmdline").read_text().split()


def why_no_guest():
    return None if (INSTALLED / "complete").exists() else "needs the qemu guest that .ci/install-guest unpacks"


class Guest:
    """It boots at once, runs `command` in the repository, and ends. `modules` are compiled for it first."""

    def __init__(self, command, modules=()):
        self._scratch = tempfile.TemporaryDirectory(prefix="rollcall-guest-")
        self._folder = Path(self._scratch.name)
        self.exchange = self._folder / "exchange"
        self.exchange.mkdir()
        environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED)}
        warm_up = [sys.executable, "-c", _WARM_UP, *_ALWAYS_USED, *modules]
        subprocess.run(warm_up, cwd=REPOSITORY, env=environment, capture_output=True)
        environment |= {"LANG": "C.UTF-8", "TMPDIR": "/guest/tmp", "PYTHONUNBUFFERED": "1"}
        line = shlex.join(["env", *(f"{name}={value}" for name, value in environment.items()), *map(str, command)])
        (self.exchange / "command").write_text(f"cd {shlex.quote(str(REPOSITORY))} && exec {line}\n")
        with (self._folder / "console").open("wb") as console:
            self._qemu = subprocess.Popen(
                self._qemu_command(),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),
            )

    def lines(self, name, patience_s=float("inf")):
        """The lines of a file of EXCHANGE as they come, until the guest ends or adds none for `patience_s`."""
        follower, heard = LineReader(self.exchange / name), time.monotonic()
        while self._qemu.poll() is None and time.monotonic() - heard < patience_s:
            time.sleep(0.2)
            for line in follower.new_lines():
                yield line
                heard = time.monotonic()
        yield from follower.new_lines(to_the_end=True)

    def status(self):
        """None unless the command has ended."""
        return int(text) if (text := tail(self.exchange / "status")) else None

    def last_words(self):
        return f"{tail(self._folder / 'console', 4000)}\n{tail(self.exchange / 'output', 4000)}"

    def close(self):
        self._qemu.kill()
        self._qemu.wait()
        self._scratch.cleanup()

    def _qemu_command(self):
        def shared(tag, path, options):
            place = str(path).replace(",", ",,")
            return "-virtfs", f"local,mount_tag={tag},path={place},security_model=none,multidevs=remap{options}"

        return [
            *(INSTALLED / "lib/ld-linux-x86-64.so.2", "--library-path", INSTALLED / "lib"),
            *(INSTALLED / "qemu-system-x86_64", "-L", INSTALLED / "firmware", "-no-user-config", "-nodefaults"),
            *("-accel", "tcg,thread=single", "-cpu", "Westmere", "-m", "3G"),  # AVX is slow to emulate
            *("-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"),
            *("-kernel", INSTALLED / "kernel", "-initrd", self._initramfs(), "-append", _KERNEL_OPTIONS),
            *shared("host", "/", ",readonly=on"),
            *shared("exchange", self.exchange, ""),
        ]

    def _initramfs(self):
        root, archive = self._folder / "initramfs", self._folder / "initramfs.cpio"
        shutil.copytree(INSTALLED / "modules", root / "modules")
        shutil.copy(INSTALLED / "busybox", root)
        shutil.copy(Path(__file__).with_name("guest_init.sh"), root / "init")
        (root / "init").chmod(0o755)
        names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
        with archive.open("wb") as file:
            pack = [INSTALLED / "busybox", "cpio", "-o", "-H", "newc"]
            subprocess.run(pack, cwd=root, input=names.encode(), stdout=file, stderr=subprocess.DEVNULL, check=True)
        return archive


def run_in_guest(command):
    """Prints the command's output, and gives its exit status."""
    if reason := why_no_guest():
        sys.exit(f"This {reason}.")
    with contextlib.closing(Guest(command)) as guest:
        for line in guest.lines("output"):
            print(line, flush=True)
        if (status := guest.status()) is None:
            sys.exit(f"The guest ended before its command did:\n{guest.last_words()}")
        return status


if __name__ == "__main__":
    sys.exit(run_in_guest(sys.argv[1:]))
