"""Nothing stale is passed off as current, and nothing is repeated unasked."""

import os
import shutil

import pytest
from tests.support.project import KEY, MASTER

from rollcall.api import submitting
from rollcall.spec import JobResult

pytestmark = pytest.mark.slow

GATED = """\
    - name: second
      after: first
      data: { path: prompts.jsonl }
      search-space: [{ gpus: 1 }]
"""


def edit_inside_weights(project):
    """Between the samples that 0.1 read, and with the file's size and date as before."""
    weights = project.root / "model/model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", 100_000)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("key.json", lambda project: project.edit("1", "0", "key.json")),
        ("rewards.py", lambda project: project.edit("return", "return 1 -", "rewards.py")),
        ("prompts.jsonl", lambda project: project.edit('"2"', '"3"', "prompts.jsonl")),
        ("./model", edit_inside_weights),
    ],
)
def test_a_changed_input_is_named_and_outdates_the_result(site, name, edit):
    site.rollcall("submit")
    site.finish()
    assert site.states() == ["succeeded"]
    edit(site.project)
    assert site.states() == ["outdated"]
    assert f"{name} has changed" in site.rollcall("submit", status=1)
    assert f"{name} has changed" in site.rollcall("run", typed="\n", status=1)
    assert (site.queued(), site.states()) == (0, ["outdated"])
    site.rollcall("submit", typed="y\n")
    assert (site.queued(), site.states("*")) == (1, ["outdated", "pending"])
    assert "Nothing to queue" in site.rollcall("submit")


def test_undoing_an_edit_makes_the_result_current_again(site):
    site.rollcall("submit")
    site.finish()
    site.project.edit("1", "0", "key.json")
    site.rollcall("submit", "--keep-finished")
    site.project.edit("0", "1", "key.json")
    site.rollcall("run")
    assert (site.queued(), site.states()) == (0, ["succeeded"])


def test_a_change_of_code_alone_is_asked_about_and_outdates_nothing(site, upgrade):
    site.rollcall("submit")
    site.finish()
    upgrade()
    assert "for a change of code alone" in site.rollcall("submit", status=1)
    for flags in (["--keep-finished"], ["--rerun-outdated"], ["--keep-finished", "--yes"]):
        site.rollcall("run", *flags)
    assert (site.queued(), site.states()) == (0, ["succeeded"])
    site.rollcall("submit", "--yes")
    assert site.queued() == 1


def test_work_that_is_not_queued_is_not_judged_again(site, upgrade, monkeypatch):
    site.rollcall("submit")
    site.finish()
    monkeypatch.setattr(submitting, "refusals", lambda jobs, *_: [f"{len(jobs)} doomed"])
    assert "Nothing to queue" in site.rollcall("submit")
    upgrade()
    assert "1 doomed" in site.rollcall("submit", status=1)
    assert "Nothing to queue" in site.rollcall("submit", "--keep-finished")
    assert "1 doomed" in site.rollcall("submit", "--keep-finished", "--set", "seed=[0,1]", status=1)


def test_renaming_repeats_nothing(site):
    project = site.project
    project.edit("tp: 2", "seed: [0, 1]")
    site.rollcall("submit")
    project.edit("name: first", "name: better")
    project.edit(KEY, f"{KEY}-new")
    for old, new in (("prompts.jsonl", "train.jsonl"), ("./model", "./base")):
        (project.root / old).rename(project.root / new)
        project.edit(old, new)
    assert "Kept 2 earlier jobs" in site.rollcall("submit")
    assert (site.queued(), site.states()) == (2, ["pending"] * 2)


def test_other_work_with_the_same_settings_is_not_asked_about(site):
    site.rollcall("submit")
    site.project.write("other.jsonl", '{"prompt": "2 + 2?", "answer": "4"}\n')
    site.rollcall("submit", "--set", "data.path=other.jsonl")
    site.rollcall("submit", "--set", "lr=0.001")
    site.project.append(MASTER, site.project.read(MASTER).replace(KEY, f"{KEY}-copy"))
    site.rollcall("submit")
    assert site.queued() == 4


def test_superseded_jobs_are_cancelled_only_on_request(site):
    site.rollcall("submit")
    site.project.append("prompts.jsonl", '{"prompt": "2 + 2?", "answer": "4"}\n')
    assert "--cancel-superseded" in site.rollcall("submit", "--yes", typed="y\n")
    assert site.states("*") == ["pending", "pending"]
    site.rollcall("submit", "--cancel-superseded")
    assert site.states("*") == ["cancelled", "pending"]
    site.project.append("prompts.jsonl", '{"prompt": "2 + 3?", "answer": "5"}\n')
    site.rollcall("submit", typed="y\ny\n")
    assert site.states("*") == ["cancelled", "cancelled", "pending"]


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_stopped_work_is_asked_about_if_it_has_a_checkpoint(site, upgrade, has_checkpoint):
    site.rollcall("submit")
    site.finish(JobResult("failed", "It broke."))
    if has_checkpoint:
        (site.ledger.store.run(site.specs()[0].id).checkpoints / "step-000004").mkdir(parents=True)
    upgrade()
    site.rollcall("submit", status=has_checkpoint)
    if has_checkpoint:
        assert "`rollcall retry` resumes 1" in site.rollcall("submit", "--keep-finished")
        site.rollcall("retry")
    assert (site.queued(), len(site.ledger.jobs)) == (1, 1 if has_checkpoint else 2)


def test_a_gate_takes_earlier_jobs_unless_they_are_outdated(site, upgrade):
    site.rollcall("submit")
    site.finish()
    upgrade()
    site.project.append(MASTER, GATED)
    site.project.edit("1", "0", "key.json")
    for flags in (["--keep-finished"], ["--where", "name=second"]):
        assert "would be judged on outdated work" in site.rollcall("submit", *flags, status=1)
    site.project.edit("0", "1", "key.json")
    site.rollcall("submit", "--where", "name=second")
    assert site.states("*") == ["succeeded", "pending"]


def test_a_result_is_found_without_the_ledger(site, upgrade):
    site.rollcall("submit")
    site.finish()
    shutil.rmtree(site.project.root / "runs/.state")
    upgrade()
    site.rollcall("submit", "--keep-finished")
    assert (site.queued(), site.states()) == (0, ["succeeded"])


def test_the_hubs_commits_count_only_on_request(site, hub):
    site.project.edit("./model", "org/new")
    site.project.edit("gpus: 2, tp: 2", "gpus: 8, ep: 8, optimizer: cpu-adam")
    site.rollcall("submit", "--offline")
    hub.repos = {"models/org/new": "1" * 40}
    assert "Kept 1 earlier job" in site.rollcall("submit")
    site.rollcall("cancel")
    site.rollcall("submit")
    site.finish()

    hub.repos = {"models/org/new": "2" * 40}
    assert "--update-revisions" in site.rollcall("submit")
    assert "the revision of org/new has changed" in site.rollcall("submit", "--update-revisions", status=1)
    assert (site.queued(), site.states()) == (0, ["succeeded"])
    site.rollcall("submit", "--update-revisions", "--yes")
    assert site.states("*") == ["cancelled", "outdated", "pending"]
    assert site.specs()[0].model_revision == "2" * 40


def test_a_moved_tag_counts_only_on_request(site, registry):
    site.project.write("configs/policy.yaml", f"registries: ['{registry.host}']")
    site.project.edit("vllm/vllm-openai:v0.26.0", f"{registry.host}/team/moving:v1")
    site.project.edit("runner: node", "runner: boxed")
    first = registry.push("team/moving:v1")["digest"]
    site.rollcall("submit")
    second = registry.push("team/moving:v1", layers=[bytes(2048)])["digest"]
    assert "Nothing to queue" in site.rollcall("submit")
    registry.delete("team/moving", first)
    assert "--update-revisions" in site.rollcall("submit", status=1)
    assert "the digest of" in site.rollcall("submit", "--update-revisions", status=1)
    site.rollcall("submit", "--update-revisions", "--yes", "--cancel-superseded")
    assert (site.queued(), site.specs()[0].image_digest) == (1, second)


def test_a_job_whose_model_has_changed_is_not_retried(site):
    site.rollcall("submit")
    site.rollcall("cancel")
    edit_inside_weights(site.project)
    assert "model has changed since" in site.rollcall("retry", status=1)
    assert site.queued() == 0
    site.project.write("model/model.safetensors", bytes(2**22))
    site.rollcall("retry")
    assert site.queued() == 1
