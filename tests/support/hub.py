"""Scripted HTTP servers on loopback: a stand-in for the Hugging Face Hub, and the means to inject faults."""

import contextlib
import json
import runpy
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from tests.support.project import QWEN3_30B


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers)
        self.server.requests.append(request)
        status, headers, body = self.server.respond(request)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):  # the client timed out
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def scripted_server(respond):
    """`respond(request)` gives a status, headers and a body. The server has `host` and `requests`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.respond, server.requests, server.host = respond, [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda respond: stack.enter_context(scripted_server(respond))


@pytest.fixture
def dead_host():
    """A port of ours on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def hub(project, serve, monkeypatch):
    """Its `repos` maps "models/org/name" to a revision; `private` and `gated` ones need the token "granted"."""

    def respond(request):
        if request.path.endswith("/config.json"):
            return 200, {}, QWEN3_30B
        granted = request.headers.get("Authorization") == "Bearer granted"
        name = request.path.removeprefix("/api/").removesuffix("/revision/main").removesuffix("/auth-check")
        if name not in server.repos or (name in server.private and not granted):
            return 404 if granted else 401, {"X-Error-Code": "RepoNotFound"}, {"error": "not found"}
        if request.path.endswith("/auth-check"):
            return 200 if granted else 401, {}, b""
        gated = "manual" if name in server.gated else False
        return (
            200,
            {},
            {
                "id": name.partition("/")[2],
                "sha": server.repos[name],
                "gated": gated,
                "private": name in server.private,
            },
        )

    server = serve(respond)
    server.repos, server.private, server.gated = {}, set(), set()
    monkeypatch.setenv("HF_ENDPOINT", f"http://{server.host}")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")  # it would be one more request
    reread_hub_variables(monkeypatch)
    return server


def reread_hub_variables(monkeypatch):
    """huggingface_hub reads most variables once, on import. This gives it those that a new process would see."""
    from huggingface_hub import constants

    fresh = runpy.run_path(constants.__file__)
    for name in fresh:
        if name.startswith(("HF_", "HUGGINGFACE_")) or name == "ENDPOINT":
            monkeypatch.setattr(constants, name, fresh[name])
    return constants
