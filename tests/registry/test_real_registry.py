"""Locking and submitting against Debian's docker-registry."""

import pytest
from tests.support.registry import running_registry

from rollcall.registry.lock import Pin, read_lock

pytestmark = pytest.mark.slow


def test_lock_pins_each_kind_of_manifest(project, registry):
    pushed = {
        "kinds/oci:v1": (registry.push("kinds/oci:v1"), ("x86_64",)),
        "kinds/docker:v1": (registry.push("kinds/docker:v1", "arm64", oci=False), ("aarch64",)),
        "kinds/index:v1": (registry.push_index("kinds/index:v1", ["amd64", "arm64", "unknown"]), ("aarch64", "x86_64")),
    }
    project.use_images(registry.host, *pushed, "kinds/oci:absent")
    outcome = project.run("images", "lock")
    assert (outcome.status, "kinds/oci:absent is missing" in outcome.err) == (1, True)
    assert read_lock(project.root) == {
        f"{registry.host}/{name}": Pin(image["digest"], architectures)
        for name, (image, architectures) in pushed.items()
    }
    wrong = [finding["message"] for finding in project.check() if finding["severity"] == "blocking"]
    assert wrong == [f"{registry.host}/kinds/docker:v1 is built for `aarch64`, but the runner `boxed` is x86_64."]


def test_a_job_keeps_the_locked_digest_until_the_lock_is_updated(project, registry):
    first = registry.push("moving:v1")["digest"]
    project.use_images(registry.host, "moving:v1")
    project.run("images", "lock")
    second = registry.push("moving:v1", config={"Env": ["A=1"]})["digest"]
    project.run("images", "lock")
    assert project.submission().jobs[0].spec.image_digest == first

    registry.delete("moving", first)
    assert project.check(online=True) == []
    assert "is missing" in project.submission().findings[0].message
    assert "moved" in project.run("images", "lock", "--update").out
    assert project.submission().jobs[0].spec.image_digest == second


def test_an_unlocked_image_is_resolved_at_submit_and_then_planned_alike(project, registry):
    digest = registry.push("unlocked:v1")["digest"]
    project.use_images(registry.host, "unlocked:v1")
    assert project.plan()[0]["id"].endswith("-provisional")
    assert project.submission(offline=True).blocked
    submission = project.submission()
    assert (submission.findings, submission.jobs[0].spec.image_digest) == ([], digest)
    submission.record()
    assert project.plan()[0]["id"] == submission.jobs[0].id
    offline = project.submission(offline=True)
    assert (offline.findings, offline.jobs[0].spec.image_digest) == ([], digest)


def test_a_digest_in_the_reference_wins_over_its_tag(project, registry):
    digest = registry.push("pinned:v1")["digest"]
    project.use_images(registry.host, f"pinned:other@{digest}")
    assert project.submission().jobs[0].spec.image_digest == digest


def test_only_the_selected_jobs_images_are_judged(project, registry):
    registry.push("selected:v1")
    project.use_images(registry.host, "selected:v1", "selected:absent")
    assert not project.submission(keys=["*-0"]).blocked
    assert project.submission().jobs == []


def test_the_registrys_challenge_is_followed_for_a_token(project, serve, tmp_path):
    tokens = serve(lambda request: (200, {}, {"access_token": "anonymous"}))
    auth = {"silly": {"realm": f"http://{tokens.host}/token", "service": "test"}}
    with running_registry(tmp_path, auth) as guarded:
        guarded.push("team/open:v1")
        project.use_images(guarded.host, "team/open:v1", also=[tokens.host])
        assert project.check(online=True) == []
    assert [request.path for request in tokens.requests] == [
        "/token?service=test&scope=repository%3Ateam%2Fopen%3Apull"
    ]


def test_a_registry_that_wants_a_password_is_private(project, tmp_path):
    (tmp_path / "htpasswd").touch()
    with running_registry(tmp_path, {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}) as closed:
        project.use_images(closed.host, "team/closed:v1")
        (finding,) = project.check(online=True)
    assert (finding["severity"], finding["line"], "is private" in finding["message"]) == ("blocking", 2, True)
