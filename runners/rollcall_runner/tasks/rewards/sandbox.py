"""Runs the model's Python in a sandbox: one process, with no network, no variables and nowhere to write.

Of the filesystem it sees only Python and its libraries. A seccomp filter keeps it from starting a second process, or
from holding memory outside its address space, so that the limit on that is a limit on all.

bubblewrap makes the sandbox where it is installed, since some systems allow only it to make namespaces. Elsewhere, as
in vLLM's image, `namespaces.py` makes the same one.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import math
import os
import platform
import secrets
import shutil
import signal
import struct
import sys
import sysconfig
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from rollcall.spec import UserError

_BWRAP_VARIABLE = "ROLLCALL_BWRAP"
_HARNESS, _NAMESPACES = Path(__file__).with_name("harness.py"), Path(__file__).with_name("namespaces.py")
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache", "/etc/alternatives")
_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
_MOST_OUTPUT = 2**25  # bytes
_WALL_PER_CPU_S = 3  # the limit is on CPU time, so that a busy node changes no score; this ends one that sleeps
# Each machine's audit number, its `clone`, and its numbers for: unshare, msgget, shmget, add_key, request_key, keyctl,
# memfd_create, and on x86 fork and vfork.
_SYSCALLS = {
    "x86_64": (0xC000003E, 56, (272, 68, 29, 248, 249, 250, 319, 57, 58)),
    "aarch64": (0xC00000B7, 220, (97, 186, 194, 217, 218, 219, 279)),
}
_ON_EVERY_MACHINE = (425, 435, 447)  # io_uring_setup, clone3 and memfd_secret
_CLONE_THREAD, _X32 = 0x10000, 0x40000000


class NoSandbox(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"`python-tests` runs the model's code only in a sandbox, and there is none: {cause}")


class Limits(NamedTuple):
    seconds: float
    memory_mib: float


class Outcome(NamedTuple):
    finished: bool  # whether it reached the end of its tests, or of a program without any
    is_late: bool
    output: str


def check_sandbox() -> None:
    if not asyncio.run(run_python("", "assert True", "", Limits(30, 1024))).finished:
        raise NoSandbox(f"{sys.executable} does not run in it. Use a Python that is installed under a prefix.")


async def run_python(code: str, tests: str | None, stdin: str, limits: Limits) -> Outcome:
    """Runs `tests` after `code`, or without them runs `code` as a program."""
    # The harness prints this as it starts, and as the tests end. An exit status would be the code's to choose.
    mark = secrets.token_hex(16)
    job = {"code": code, "tests": tests, "mark": mark, "packages": sysconfig.get_path("purelib")}
    job_text = json.dumps(job | {"seconds": math.ceil(limits.seconds), "memory": int(limits.memory_mib * 2**20)})
    with contextlib.ExitStack() as files:
        contents = _seccomp_filter(), job_text.encode(), stdin.encode(errors="replace")
        rules, described, given = (_as_file(content, files) for content in contents)
        variables = _VARIABLES | {"LD_LIBRARY_PATH": os.pathsep.join(_library_path())}
        try:
            process = await asyncio.create_subprocess_exec(
                *_command(rules, described),
                stdin=given,
                stdout=PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=(rules, described),
                env=variables,
                start_new_session=True,
            )
        except OSError as error:
            raise NoSandbox(
                f"it cannot be started ({error}). If {_BWRAP_VARIABLE} is set, correct or unset it."
            ) from error
    output, is_late = bytearray(), False
    try:
        await asyncio.wait_for(_read_to_end(process, output), _WALL_PER_CPU_S * limits.seconds + 1)
    except asyncio.TimeoutError:
        is_late = True
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()
    said, started, printed = output.decode(errors="replace").partition(mark)
    if not (started or is_late):
        fix = "Allow unprivileged user namespaces, or use a reward of your own that calls a sandbox elsewhere."
        raise NoSandbox(f"making it failed ({said.strip()[-300:] or f'exit status {process.returncode}'}). {fix}")
    finished = process.returncode == 0 and (tests is None or mark in printed)
    return Outcome(finished, is_late or process.returncode == 128 + signal.SIGKILL, printed)


async def _read_to_end(process: asyncio.subprocess.Process, output: bytearray) -> None:
    assert process.stdout
    while block := await process.stdout.read(2**16):
        output += block
        if len(output) > _MOST_OUTPUT:
            return
    await process.wait()


def _command(rules: int, job: int) -> list[str]:
    python = os.path.realpath(sys.executable)
    own = (python, str(Path(python).parent.parent / "lib"), *map(sysconfig.get_path, ("stdlib", "purelib")))
    shown = dict.fromkeys((*_LIBRARIES, *_library_path(), *own))
    program = (python, "-s", "/harness.py", str(job))
    if not (bwrap := os.environ.get(_BWRAP_VARIABLE) or shutil.which("bwrap")):
        mounts = (*(word for path in shown for word in (path, path)), str(_HARNESS), "/harness.py")
        return [python, "-I", "-S", str(_NAMESPACES), str(rules), *mounts, "--", *program]
    return [
        *(bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--seccomp", str(rules)),
        *(word for path in shown for word in ("--ro-bind-try", path, path)),
        *("--ro-bind", str(_HARNESS), "/harness.py", "--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
        *("--chdir", "/", *program),
    ]


def _library_path() -> list[str]:
    """Lists the library folders of LD_LIBRARY_PATH, without which a Python from a site's modules cannot start."""
    paths = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return [str(path) for path in paths if path.is_absolute() and path.name in ("lib", "lib64")]


def _as_file(content: bytes, files: contextlib.ExitStack) -> int:
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
    file.write(content)
    file.seek(0)
    return file.fileno()


def _seccomp_filter() -> bytes:
    """Writes classic BPF. A refused call gets ENOSYS, upon which glibc starts its threads with `clone`."""
    if (machine := platform.machine()) not in _SYSCALLS:
        raise NoSandbox(f"its filter is written for {' and '.join(_SYSCALLS)}, and this machine is {machine}.")
    audit, clone, refused = _SYSCALLS[machine]
    load, if_equal, if_at_least, if_bit, give = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x00050000 | errno.ENOSYS)
    # A line is an operation, the lines to skip if it holds and if it does not, and its operand.
    lines = [(load, 0, 0, 4), (if_equal, 1, 0, audit), refuse, (load, 0, 0, 0), (if_at_least, 0, 1, _X32), refuse]
    for number in (*refused, *_ON_EVERY_MACHINE):
        lines += [(if_equal, 0, 1, number), refuse]
    lines += [(if_equal, 0, 3, clone), (load, 0, 0, 16), (if_bit, 1, 0, _CLONE_THREAD), refuse, allow]
    return b"".join(struct.pack("HBBI", *line) for line in lines)
