"""The runner's small HTTP client, and what a benchmark script needs in order to start."""

import os
import socketserver
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from tests.support.hub import dead_host, scripted_server  # noqa: F401

import rollcall
import rollcall_runner
from rollcall_runner.runtime.server_requests import get_text


@pytest.fixture(autouse=True)
def proxy(monkeypatch):
    with scripted_server(lambda request: (200, {}, b"the proxy's page")) as server:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://{server.host}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield


def test_a_page_comes_from_the_server_and_every_failure_is_an_os_error(dead_host):  # noqa: F811
    with scripted_server(lambda request: (200 if request.path == "/metrics" else 503, {}, b"ours")) as server:
        assert get_text(f"http://{server.host}/metrics", 60) == "ours"
        with pytest.raises(OSError, match="HTTP 503"):
            get_text(f"http://{server.host}/other", 60)
    with pytest.raises(OSError, match="refused"):
        get_text(f"http://{dead_host}/metrics", 60)


def test_a_page_comes_over_a_unix_socket():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nours")

    with tempfile.TemporaryDirectory() as folder, socketserver.UnixStreamServer(f"{folder}/s", Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert get_text("http://localhost/metrics", 60, Path(folder, "s")) == "ours"
        with pytest.raises(OSError, match="No such file"):
            get_text("http://localhost/metrics", 60, Path(folder, "absent"))


def test_a_benchmark_script_starts_with_the_standard_library_alone():
    roots = os.pathsep.join(str(Path(package.__file__).parents[1]) for package in (rollcall, rollcall_runner))
    program = "import rollcall_runner.__main__, rollcall_runner.bench.job"
    done = subprocess.run([sys.executable, "-S", "-c", program], env={"PYTHONPATH": roots}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
