import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.hub import reread_hub_variables
from tests.support.project import MASTER, REVISION

from rollcall.checks.submission import prepare_submission
from rollcall.registry import http
from rollcall.registry.resolved import HubRepo
from rollcall.spec.hub_cache import hf_home
from rollcall.sweep.select import Selection

NEWER = "2" * 40


def told(submission):
    return [(finding.severity, str(finding.place), finding.message) for finding in submission.findings]


def test_revisions_reach_the_spec_and_plan_shows_the_same_id(project, hub):
    hub.repos = {"models/org/new": NEWER, "datasets/org/set": REVISION}
    project.edit("org/tiny", "org/new")
    project.edit("prompts.jsonl", "org/set")
    project.edit("tp: 2", "seed: [0, 1]")
    assert project.plan()[0]["id"].endswith("-provisional")
    assert project.found(online=True) == [("fit", "warning", 3)]
    assert hub.requests == []

    submission = project.submission()
    spec = submission.jobs[0].spec
    assert (spec.model_revision, spec.settings["data"]["revision"], len(hub.requests)) == (NEWER, REVISION, 3)
    assert not (project.root / "runs").exists()
    submission.record()
    assert [job["id"] for job in project.plan()] == [job.id for job in submission.jobs]

    hub.repos["datasets/org/set"] = NEWER
    kept = project.submission()
    assert (kept.jobs[0].id, kept.context.resolved.moved) == (spec.id, ["org/set"])
    updated = prepare_submission(project.root, Selection(), offline=False, update_revisions=True)
    assert updated.jobs[0].spec.settings["data"]["revision"] == NEWER
    updated.record()
    kept.record()  # as another shell might, a moment later
    assert project.plan()[0]["id"] == updated.jobs[0].id != spec.id


def test_the_hubs_revision_wins_over_the_caches(project, hub):
    hub.repos = {"models/org/tiny": NEWER}
    assert project.submission().jobs[0].spec.model_revision == NEWER


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [("org/tiny", "org/absent", 3), ("prompts.jsonl", "org/absent", 12), ("org/tiny", "a b/c/d", 3)],
)
def test_a_name_that_does_not_exist_gets_one_message_and_no_job(project, hub, old, new, line):
    project.edit(old, new)
    project.edit("tp: 2", "seed: [0, 1]")
    submission = project.submission()
    ((severity, place, message),) = told(submission)
    assert (severity, place, submission.jobs) == ("blocking", f"{MASTER}:{line}", [])
    assert f"`{new}` does not exist" in message


@pytest.mark.parametrize("kind", ["private", "gated"])
def test_the_token_opens_what_is_closed(project, hub, monkeypatch, kind):
    hub.repos = {"models/org/closed": NEWER}
    getattr(hub, kind).add("models/org/closed")
    project.edit("org/tiny", "org/closed")
    (finding,) = project.submission().findings
    assert (finding.severity, "HF_TOKEN" in finding.fix) == ("blocking", True)
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert told(project.submission()) == []
    monkeypatch.delenv("HF_TOKEN")
    project.write("../hf/token", "granted\n")
    assert told(project.submission()) == []


@pytest.mark.parametrize(("content_type", "blocked"), [("application/json", True), ("text/html", False)])
def test_a_mirrors_refusal_blocks_and_a_firewalls_does_not(project, hub, content_type, blocked):
    hub.respond = lambda request: (403, {"Content-Type": content_type}, b"")
    assert told(project.submission()) == []
    project.edit("org/tiny", "org/uncached")
    assert project.submission().blocked == blocked


def test_unreachable_is_not_missing(project, hub, dead_host, monkeypatch):
    monkeypatch.setattr(http, "RETRY_DELAYS", ())
    monkeypatch.setenv("HF_ENDPOINT", f"http://{dead_host}")
    reread_hub_variables(monkeypatch)
    assert project.submission().jobs[0].spec.model_revision == REVISION
    project.edit("org/tiny", "org/uncached")
    submission = project.submission()
    ((severity, _, message),) = told(submission)
    assert (severity, "unreachable" in message, submission.jobs[0].provisional) == ("warning", True, True)


def test_offline_asks_nothing_and_uses_the_cache(project, hub, monkeypatch):
    assert project.submission(offline=True).jobs[0].spec.model_revision == REVISION
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.write(f"../hf/hub/models--org--by-revision/snapshots/{NEWER}/config.json", '{"model_type": "llama"}')
    project.edit("org/tiny", "org/by-revision")
    assert project.submission().jobs[0].spec.model_revision == NEWER
    assert hub.requests == []


def test_a_damaged_record_is_only_a_lost_cache(project):
    before = project.plan()
    project.write("runs/.resolved.json", '{"version": 1, "revisions": 3')
    assert project.plan() == before
    project.submission().record()
    assert project.plan() == before


def test_evaluation_data_is_resolved_too(project, hub):
    project.edit("steps: 24", "eval: { data: { path: org/held-out } }")
    assert [place for _, place, _ in told(project.submission())] == [f"{MASTER}:13"]
    hub.repos = {"datasets/org/held-out": NEWER}
    assert project.submission().jobs[0].spec.settings["eval"]["data"]["revision"] == NEWER


@pytest.mark.parametrize("faults", [[503], [429, 502], [401]])
def test_a_passing_fault_or_an_expired_token_does_not_cost_the_revision(project, hub, monkeypatch, faults):
    monkeypatch.setattr(http, "RETRY_DELAYS", (0, 0))
    monkeypatch.setenv("HF_TOKEN", "expired")
    hub.repos, respond, left = {"models/org/tiny": NEWER}, hub.respond, list(faults)
    hub.respond = lambda request: (left.pop(0), {}, b"") if left else respond(request)
    assert project.submission().jobs[0].spec.model_revision == NEWER
    assert ("Authorization" in hub.requests[len(faults)].headers) == (faults != [401])


def test_no_token_is_sent_where_the_user_forbids_that(project, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "mine")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    project.submission()
    assert {"Authorization" in request.headers for request in hub.requests} == {False}


@pytest.mark.parametrize(
    ("token", "body", "cause"),
    [("sécret-words", b"", "characters that HTTP"), ("", b"<html>", "no revision"), ("", b"[]", "no revision")],
)
def test_a_bad_token_or_answer_is_a_warning(project, hub, monkeypatch, token, body, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.respond = lambda request: (200, {}, body)
    project.edit("org/tiny", "org/uncached")
    ((severity, _, message),) = told(project.submission())
    assert (severity, cause in message, "words" in message) == ("warning", True, False)


@pytest.mark.parametrize(
    "variables",
    [{}, {"XDG_CACHE_HOME": "/x"}, {"HF_HOME": "$SCRATCH/hf"}, {"HF_HOME": "~/hf"}, {"HF_HUB_CACHE": "${SCRATCH}/hub"}],
)
def test_offline_commands_look_in_the_cache_that_huggingface_hub_uses(project, monkeypatch, variables):
    for name in ("HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (variables | {"SCRATCH": "/scratch"}).items():
        monkeypatch.setenv(name, value)
    theirs = reread_hub_variables(monkeypatch)
    assert hf_home() == Path(theirs.HF_HOME)
    assert HubRepo("dataset", "org/set").cache_folder == Path(theirs.HF_HUB_CACHE, "datasets--org--set")


@pytest.mark.parametrize("command", [["check", "--offline"], ["plan"]])
def test_offline_commands_do_not_import_huggingface_hub(project, command):
    argv = [sys.executable, "-X", "importtime", "-m", "rollcall", *command]
    done = subprocess.run(argv, cwd=project.root, capture_output=True, text=True, check=True)
    assert "rollcall.registry.resolved" in done.stderr
    assert "huggingface_hub" not in done.stderr
