"""Lists the listening sockets of the jobs that a test has started, and tries those, and no others, as another user."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

STRANGER = Path(__file__).with_name("stranger.py")
_LISTENING, _ACCEPTS = "0A", "00010000"


class Listener(NamedTuple):
    address: str | tuple[str, int]
    is_private: bool  # in another network namespace than the test's


def family_of(root):
    """The runners of the run folders below `root`, with all that they started."""
    runners = [
        process
        for process in psutil.process_iter(["cmdline"])
        if "rollcall_runner" in (words := process.info["cmdline"] or ())
        and any(Path(word).is_relative_to(root) for word in words)
    ]
    found = set(runners)
    for runner in runners:
        with contextlib.suppress(psutil.Error):
            found.update(runner.children(recursive=True))
    return found


def listeners(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(OSError):  # it has ended
            found.update(_listeners(Path(f"/proc/{process.pid}")))
    return found


def _listeners(proc):
    owned = set()
    for descriptor in (proc / "fd").iterdir():
        with contextlib.suppress(OSError):
            owned.add(str(descriptor.readlink()))
    is_private = (proc / "ns/net").readlink() != Path("/proc/self/ns/net").readlink()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for row in _rows(proc / "net" / table):
            if row[3] == _LISTENING and f"socket:[{row[9]}]" in owned:
                host, port = row[1].split(":")
                packed = b"".join(bytes.fromhex(host[at : at + 8])[::-1] for at in range(0, len(host), 8))
                yield Listener((socket.inet_ntop(family, packed), int(port, 16)), is_private)
    for row in _rows(proc / "net/unix"):
        if row[3] == _ACCEPTS and f"socket:[{row[6]}]" in owned:
            yield Listener(row[7], is_private)


def _rows(table):
    return [line.split() for line in table.read_text().splitlines()[1:]] if table.exists() else []


def try_as_a_stranger(found):
    """Maps each to "closed", "silent" or "answers". Without root, files cannot be tried, so their modes decide."""
    outcomes, tried = {}, []
    with contextlib.ExitStack() as held:
        for each in found:
            if isinstance(each.address, tuple):
                is_ours = not each.is_private or _hold(each.address[1], held)
            elif each.address.startswith("@"):
                is_ours = not each.is_private
            else:
                is_ours = os.geteuid() == 0 or not _in_a_private_folder(Path(each.address))
            if is_ours:
                tried.append(each)
            else:
                outcomes[each] = "closed"
        addresses = json.dumps([_target(each) for each in tried])
        said = subprocess.run([sys.executable, "-I", STRANGER], input=addresses, stdout=subprocess.PIPE, text=True)
    return outcomes | dict(zip(tried, json.loads(said.stdout), strict=True))


def _hold(port, held):
    """The same port outside the job's namespace may be somebody else's, which must be left alone."""
    with contextlib.suppress(OSError):
        held.enter_context(socket.socket()).bind(("127.0.0.1", port))
        return True
    return False


def _in_a_private_folder(path):
    return any(folder.exists() and not folder.stat().st_mode & 0o011 for folder in path.parents)


def _target(listener):
    if isinstance(address := listener.address, str):
        return "\0" + address[1:] if address.startswith("@") else address
    return ("127.0.0.1", address[1]) if listener.is_private or address[0] in ("0.0.0.0", "::") else address


def ways_in(outcomes, metrics_ports=()):
    """Only gloo's, NCCL's and CUDA's own sockets may be open. They answer no stranger, and stay off the network."""

    def may_be_open(address, outcome):
        if isinstance(address, str):
            return outcome == "silent" and ("nccl" in address or "cuda" in address)
        return address[0] == "127.0.0.1" and (outcome == "silent" or address[1] in metrics_ports)

    reached = {each.address: outcome for each, outcome in outcomes.items() if outcome != "closed"}
    return {address for address, outcome in reached.items() if not may_be_open(address, outcome)}


@contextlib.contextmanager
def nobody_gets_in(root):
    """Tries each socket that the jobs below `root` open meanwhile. It yields the outcomes, which fill in."""
    outcomes, metrics_ports, is_over = {}, set(), threading.Event()

    def try_new_sockets():
        """Trials wait on silent sockets, so they run apart: a short-lived server would otherwise be missed."""
        trials = []
        while not is_over.wait(0.5):
            if new := listeners(family_of(root)) - outcomes.keys():
                outcomes.update(dict.fromkeys(new, "untried"))
                trials.append(threads.submit(lambda new=new: outcomes.update(try_as_a_stranger(new))))
        for trial in trials:
            trial.result()

    def note_metrics_ports():
        """In a thread of its own, since a short job may end, and remove these files, while its sockets are tried."""
        while not is_over.wait(0.2):
            for file in (*root.glob(".targets/*.json"), *root.glob("runs/.targets/*.json")):
                with contextlib.suppress(OSError):
                    metrics_ports.add(int(json.loads(file.read_text())[0]["targets"][0].rpartition(":")[2]))

    with ThreadPoolExecutor(16) as threads:
        watchers = [threads.submit(each) for each in (try_new_sockets, note_metrics_ports)]
        try:
            yield outcomes
        finally:
            is_over.set()
        for watcher in watchers:
            watcher.result()
    print(*sorted(map(str, outcomes.items())), sep="\n")
    assert outcomes, "no socket was seen"
    found = ways_in(outcomes, metrics_ports)
    assert not found, f"another user gets in at {found}"
