"""Starts a program in new namespaces, as `sandbox.py` has bubblewrap do where that is installed.

    python -I -S namespaces.py FILTER_FD [SOURCE TARGET]... -- PROGRAM...

The program's root holds only the sources, read-only. It has no capability, and runs under the seccomp filter that
FILTER_FD holds. A step that fails ends this script before the program starts. It runs once for each test, so it imports
little, and nothing of Rollcall's.
"""

# It does without pathlib, which is slow to import.
# ruff: noqa: PTH103, PTH110, PTH112, PTH120, PTH123

import ctypes
import errno
import os
import sys

# Mounts, cgroups, host name, IPC, users, process ids and the network.
_NAMESPACES = 0x00020000 | 0x02000000 | 0x04000000 | 0x08000000 | 0x10000000 | 0x20000000 | 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE, _DETACH = 0x1, 0x20, 0x1000, 0x4000, 0x40000, 2
_LOCKED = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # a remount must repeat these, and `mount` has the same bits
_SET_PDEATHSIG, _SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER_MODE, _SIGKILL = 1, 4, 22, 38, 2, 9
_INET, _DATAGRAM, _SET_FLAGS, _UP = 2, 2, 0x8914, 1
_NOBODY = 65534  # whoever is not root in the namespace loses its capabilities on exec
_STAGE = "/dev"  # any folder that every system has; the new root covers it only in the new namespace
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_libc = ctypes.CDLL(None, use_errno=True)


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("lines", ctypes.c_char_p))


def main() -> None:
    end = sys.argv.index("--")
    rules, pairs, program = int(sys.argv[1]), sys.argv[2:end], sys.argv[end + 1 :]
    _unshare()
    _start_loopback()
    _call("prctl", _SET_PDEATHSIG, _SIGKILL)
    _change_root(dict(zip(pairs[1::2], pairs[::2], strict=True)) | {path: path for path in _DEVICES})
    _go_on_in_child()
    # This is process 1, whose end ends the namespace. It is not the program, which could undo the next line.
    _call("prctl", _SET_PDEATHSIG, _SIGKILL)
    _call("prctl", _SET_DUMPABLE, 0)
    _go_on_in_child()
    os.setsid()
    with os.fdopen(rules, "rb") as file:
        lines = file.read()
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("prctl", _SET_SECCOMP, _FILTER_MODE, ctypes.byref(_Filter(len(lines) // 8, lines)))
    os.execv(program[0], program)


def _unshare() -> None:
    maps = {"setgroups": "deny", "uid_map": f"{_NOBODY} {os.geteuid()} 1", "gid_map": f"{_NOBODY} {os.getegid()} 1"}
    _call("unshare", _NAMESPACES)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def _start_loopback() -> None:
    """Brings the loopback interface up, so that the program may talk to itself as it may under bubblewrap."""
    control = _libc.socket(_INET, _DATAGRAM, 0)
    _call("ioctl", control, _SET_FLAGS, b"lo".ljust(16, b"\0") + _UP.to_bytes(2, sys.byteorder) + bytes(22))
    os.close(control)


def _change_root(sources: dict[str, str]) -> None:
    """Switches to a new root that shows each source at its target. A source that does not exist is left out."""
    _call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    own = os.open("/proc/self", os.O_PATH)
    opened = {target: os.open(source, os.O_PATH) for target, source in sources.items() if os.path.exists(source)}
    # A target below another comes with it, but may be a link there, so it is also shown where that leads.
    opened |= {os.path.realpath(target): opened[target] for target in opened if sources[target] == target}
    _call("mount", "tmpfs", _STAGE, "tmpfs", os.ST_NOSUID | os.ST_NODEV, "mode=755")
    for target, descriptor in opened.items():
        if not any(target.startswith(f"{other}/") for other in opened):
            _bind(f"/proc/self/fd/{descriptor}", _STAGE + target)
    os.chdir(_STAGE)
    _call("pivot_root", ".", ".")
    _call("umount2", ".", _DETACH)
    os.chdir("/")
    with os.fdopen(os.open("mountinfo", os.O_RDONLY, dir_fd=own), "rb") as file:
        for line in file.readlines():
            _make_read_only(_unescaped(line.split(b" ")[4]))


def _bind(source: str, target: str) -> None:
    os.makedirs(target if os.path.isdir(source) else os.path.dirname(target), exist_ok=True)
    if not os.path.isdir(source):
        os.close(os.open(target, os.O_CREAT))
    _call("mount", source, target, None, _BIND | _RECURSIVE, None)


def _make_read_only(path: bytes) -> None:
    """Remounts one mount read-only.

    Each needs its own call, such as those of a GPU driver's libraries in a container.
    """
    try:
        _call("mount", None, path, None, _REMOUNT | _BIND | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED, None)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EINVAL):  # another mount covers this one
            raise


def _unescaped(path: bytes) -> bytes:
    """Undoes the octal escapes with which the kernel writes a mount's path, such as that of a space."""
    first, *rest = path.split(b"\\")
    return first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in rest)


def _go_on_in_child() -> None:
    """Forks, and returns only in the child. The parent waits, and exits with the child's status as a shell gives it."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)


def _call(name: str, *arguments: object) -> None:
    longs = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments)
    if getattr(_libc, name)(*(os.fsencode(each) if isinstance(each, str) else each for each in longs)):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(str(error))
