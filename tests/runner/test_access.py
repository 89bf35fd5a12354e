"""The private network, and the check of a job's sockets that the end-to-end tests make for each kind of job."""

import http.server
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from tests.support.jobs import run_folder, small_job
from tests.support.listeners import Listener, listeners, try_as_a_stranger, ways_in

from rollcall.fit.exposure import SHARED_NETWORK_VARIABLE
from rollcall.spec import JobResult
from rollcall_runner.rollout.vllm.guard import FOLDER_VARIABLE
from rollcall_runner.runtime.child_process import ChildProcess
from rollcall_runner.runtime.environment import private_folder
from rollcall_runner.runtime.ports import reserved_port
from rollcall_runner.runtime.private_network import private_network, tcp_socket
from rollcall_runner.runtime.server_requests import request

pytestmark = pytest.mark.slow


def test_the_check_finds_an_open_store_server_and_unix_socket():
    from torch.distributed import TCPStore

    before = listeners([psutil.Process()])
    with ExitStack() as cleanup:
        bound = socket.create_server(("127.0.0.1", 0))  # only its answer can give this store away
        store = TCPStore("127.0.0.1", bound.getsockname()[1], is_master=True, master_listen_fd=bound.detach())
        server = cleanup.enter_context(http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler))
        threading.Thread(target=server.serve_forever).start()
        cleanup.callback(server.shutdown)
        shared = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        shared.chmod(0o755)
        for path in (shared / "socket", cleanup.enter_context(private_folder()) / "socket"):
            cleanup.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
            path.chmod(0o777)
        outcomes = try_as_a_stranger(listeners([psutil.Process()]) - before)
    assert len(outcomes) == 4
    assert ways_in(outcomes) == {("127.0.0.1", store.port), server.server_address, str(shared / "socket")}


def test_only_the_job_reaches_a_server_in_its_network(tmp_path):
    before = set(psutil.Process().children())
    with private_network("the servers"), reserved_port() as port, ExitStack() as cleanup:
        argv = [sys.executable, "-m", "http.server", str(port), "--bind", "127.0.0.1", "--directory", str(tmp_path)]
        server = ChildProcess("the server", argv, os.environ, tmp_path / "log")
        cleanup.callback(server.stop)
        server.wait_until(lambda: cleanup.enter_context(tcp_socket()).connect_ex(("127.0.0.1", port)) == 0, 60)
        for _ in range(100):  # more than wait in the supply
            assert request("HEAD", f"http://127.0.0.1:{port}/", timeout_s=60).status_code == 200
        found = listeners(set(psutil.Process().children()) - before)
        assert try_as_a_stranger(found) == {Listener(("127.0.0.1", port), is_private=True): "closed"}
    assert set(psutil.Process().children()) <= before


UNPRIVILEGED = """
import os, pathlib, sys
from rollcall_runner.runtime.private_network import private_network
from rollcall_runner.runtime.child_process import ChildProcess
log = pathlib.Path(sys.argv[1])
with private_network("the servers"):
    ChildProcess("sh", ["sh", "-c", "id -u; readlink /proc/self/ns/net"], os.environ, log).wait()
"""


def test_a_user_without_privileges_in_a_container_gets_one_too(tmp_path):
    """As enroot does, the test maps the user into a user namespace, where the program has no capabilities."""
    container = ["unshare", "--map-user=1234", "--map-group=1234"]
    subprocess.run([*container, sys.executable, "-c", UNPRIVILEGED, tmp_path / "log"], check=True)
    user, network = (tmp_path / "log").read_text().split()
    assert user == "1234" and network != str(Path("/proc/self/ns/net").readlink())


# In a user namespace of the test's own, with no room for a further one: as in a container that allows none.
WITHOUT_NAMESPACES = 'for kind in user net; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec "$@"'


@pytest.mark.parametrize(
    ("router", "variables", "words"),
    [
        ("random", {}, "`private-network: false`"),
        ("random", {SHARED_NETWORK_VARIABLE: "1"}, "there is no folder"),
        ("direct", {}, "there is no folder"),
    ],
)
def test_without_namespaces_only_a_job_that_needs_one_stops_for_it(tmp_path, router, variables, words):
    """The others get as far as their missing model."""
    job = small_job(tmp_path, tmp_path / "missing", rollout={"engine": "vllm", "router": router})
    folder = run_folder(tmp_path / "run", job)
    (tmp_path / "vllm-0.26.0.dist-info").mkdir()
    (tmp_path / "vllm-0.26.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.26.0\n")
    variables = variables | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    runner = [sys.executable, "-m", "rollcall_runner", folder.root]
    subprocess.run(["unshare", "-Ur", "sh", "-ec", WITHOUT_NAMESPACES, "sh", *runner], env=os.environ | variables)
    assert words in JobResult.read(folder.result).error


WORKER = """
import ctypes, sys, torch.distributed as dist
import rollcall_runner.rollout.vllm.private
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="tcp://127.0.0.1:0", rank=rank, world_size=2)
assert isinstance(dist.distributed_c10d._get_default_store()._underlying_non_prefix_store, dist.FileStore)
both = [None, None]
dist.all_gather_object(both, ctypes.c_int(rank))
assert [each.value for each in both] == [0, 1]
assert len(dist.distributed_c10d._object_to_tensor(list(range(1000)), "cpu", None)[0]) == 32
dist.barrier()
dist.destroy_process_group()
"""


def test_an_engines_workers_meet_and_pass_objects_in_their_folder(tmp_path):
    environment = os.environ | {FOLDER_VARIABLE: str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, rank], env=environment) for rank in "01"]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
