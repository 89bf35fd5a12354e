"""What a real registry will not do on request: scripted servers inject the faults."""

import threading

import httpx
import pytest
from tests.support.registry import digest_of

from rollcall.registry import http
from rollcall.registry.lock import Pin, read_lock, write_lock
from rollcall.registry.reference import parse_image

INDEX = {"manifests": [{"platform": {"architecture": "amd64", "os": "linux"}}]}
PIN = Pin(f"sha256:{'1' * 64}", ("x86_64",))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(http, "RETRY_DELAYS", (0, 0))


@pytest.mark.parametrize(
    ("reply", "words", "in_check"),
    [
        ((404, {}, {}), "is missing", "blocking"),
        ((403, {}, {}), "is private", "blocking"),
        ((429, {"Retry-After": 3600}, {}), "rate-limited", "warning"),
        ((503, {}, {}), "unreachable (HTTP 503)", "warning"),
        ((200, {}, b"<html>Log in</html>"), "unreachable (its answer is not", "warning"),
        ((403, {"Content-Type": "text/html"}, b"Blocked"), "unreachable (a web page", "warning"),
        ((307, {"Location": "/v2/a/manifests/b"}, {}), "in a circle", "warning"),
    ],
)
def test_each_failure_has_its_message_and_stops_a_real_submission(project, serve, reply, words, in_check):
    project.use_images(serve(lambda request: reply).host, "a:b")
    (finding,) = project.check(online=True)
    assert (finding["severity"], words in finding["message"]) == (in_check, True)
    assert project.submission(dry_run=True).blocked == (in_check == "blocking")
    assert project.submission().blocked
    assert project.run("images", "lock").status == 1
    assert read_lock(project.root) == {}


def test_without_internet_only_a_locked_image_can_be_submitted(project, dead_host):
    project.use_images(dead_host, "a:b")
    assert project.submission().blocked
    write_lock(project.root, {f"{dead_host}/a:b": PIN})
    assert project.run("images", "lock", "--update").status == 1
    for submission in (project.submission(), project.submission(offline=True)):
        assert (submission.findings, submission.jobs[0].spec.image_digest) == ([], PIN.digest)


def test_a_locked_image_costs_check_no_request_and_submit_one_head(project, serve):
    server = serve(lambda request: (200, {}, INDEX))
    project.use_images(server.host, "a:b", "a:b")
    write_lock(project.root, {f"{server.host}/a:b": PIN})
    assert (project.check(online=True), server.requests) == ([], [])
    project.submission()
    assert [(r.method, r.path) for r in server.requests] == [("HEAD", f"/v2/a/manifests/{PIN.digest}")]


def test_a_passing_fault_is_retried(project, serve):
    replies = [(502, {}, {}), (429, {"Retry-After": 0}, {}), (200, {}, INDEX)]
    project.use_images(serve(lambda request: replies.pop(0)).host, "a:b")
    assert project.check(online=True) == []


def test_a_silent_registry_times_out(project, serve, monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.05)
    done = threading.Event()
    project.use_images(serve(lambda request: (done.wait(), (200, {}, INDEX))[1]).host, "a:b")
    findings = project.check(online=True)
    done.set()
    assert "no answer within" in findings[0]["message"]


def test_images_are_looked_up_side_by_side(project, serve):
    together = threading.Barrier(6, timeout=4)
    server = serve(lambda request: (together.wait(), (200, {}, INDEX))[1])
    project.use_images(server.host, *(f"a:{number}" for number in range(6)))
    assert project.run("images", "lock").status == 0


@pytest.mark.parametrize("route", ["image", "realm", "redirect", "blob"])
def test_no_request_goes_to_a_host_outside_the_policy(project, serve, route):
    outside = serve(lambda request: (200, {}, INDEX))

    def respond(request):
        if route == "realm":
            return 401, {"WWW-Authenticate": f'Bearer realm="http://{outside.host}/token"'}, {}
        if route == "blob" and "manifests" in request.path:
            return 200, {}, {"config": {"digest": PIN.digest}}
        return 307, {"Location": f"http://{outside.host}/"}, {}

    project.use_images(outside.host if route == "image" else serve(respond).host, "a:b")
    if route == "image":
        project.write("configs/policy.yaml", "severities: {image-public: warning}")
    assert project.check(online=True)
    assert outside.host in project.run("images", "lock").err
    assert project.submission().blocked == (route != "blob")
    assert outside.requests == []


@pytest.mark.parametrize(
    ("store", "sent", "words"),
    [
        ("images.s3.dualstack.us-east-1.amazonaws.com", b"", "is built for `aarch64`"),
        ("images.0a1b.r2.cloudflarestorage.com", b"", "is built for `aarch64`"),
        ("images.s3.amazonaws.com", b" ", "has another digest"),
    ],
)
def test_an_architecture_kept_in_an_object_store_is_judged_before_the_queue(project, monkeypatch, store, sent, words):
    config = b'{"architecture": "arm64", "os": "linux"}'

    def respond(request):
        if request.url.host == store:
            assert "Authorization" not in request.headers
            return httpx.Response(200, content=config + sent)
        if request.url.path == "/token":
            return httpx.Response(200, json={"token": "t"})
        if "Authorization" not in request.headers:
            return httpx.Response(401, headers={"WWW-Authenticate": 'Bearer realm="https://registry.test/token"'})
        if "manifests" in request.url.path:
            return httpx.Response(200, json={"config": {"digest": digest_of(config)}})
        return httpx.Response(307, headers={"Location": f"https://{store}/blob"})

    monkeypatch.setattr(http, "_client", lambda direct: httpx.Client(transport=httpx.MockTransport(respond)))
    project.use_images("registry.test", "a:b")
    submission = project.submission()
    assert submission.blocked
    assert words in submission.findings[0].message


def test_a_token_does_not_follow_a_redirect_to_another_host(project, serve):
    mirror = serve(lambda request: (200, {}, INDEX))

    def respond(request):
        if request.path.startswith("/token"):
            return 200, {}, {"token": "t"}
        if "Authorization" in request.headers:
            return 307, {"Location": f"http://{mirror.host}/"}, {}
        return 401, {"WWW-Authenticate": f'Bearer realm="http://{request.headers["Host"]}/token",scope="x"'}, {}

    project.use_images(serve(respond).host, "a:b", also=[mirror.host])
    assert project.check(online=True) == []
    assert "Authorization" not in mirror.requests[0].headers


def test_a_manifest_that_is_not_the_digests_is_not_believed(project, serve):
    project.use_images(serve(lambda request: (200, {}, INDEX)).host, f"a@{PIN.digest}")
    assert "another digest" in project.submission().findings[0].message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("<<<<<<< HEAD", "images/lock.json:1: not a lock file"),
        ('{"version": 1, "images": {"a": {"digest": "x; true", "architectures": []}}}', "no sha256 digest"),
        ('{"version": 2}', "newer"),
    ],
)
def test_a_damaged_lock_is_explained(project, content, words):
    project.write("images/lock.json", content)
    assert words in project.run("plan").err


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("index.docker.io/vllm/vllm-openai:v1", "docker.io/vllm/vllm-openai:v1"),
        ("nvcr.io#nvidia/a/b:1.0", "nvcr.io/nvidia/a/b:1.0"),
        (f"registry-1.docker.io#a/b:{PIN.digest}", f"docker.io/a/b@{PIN.digest}"),
        (f"localhost:5000/a:b@{PIN.digest}", f"localhost:5000/a:b@{PIN.digest}"),
    ],
)
def test_spellings_of_a_reference(text, canonical):
    assert str(parse_image(text)) == canonical
    assert parse_image(canonical) == parse_image(text)
