"""`from` names another job's checkpoint or model."""

import shutil

import pytest

from rollcall.cluster.state.inheritance import inherit, saved_steps
from rollcall.spec import JobResult
from rollcall.spec.lineage import parent_of

pytestmark = pytest.mark.slow


def test_a_branch_has_its_parents_step_and_outlives_it(site):
    (old,) = site.train(steps=(12, 24))
    branch = ("--set", f"from={old}@12", "--set", "lr=[0.1,0.2]")
    site.rollcall("submit", *branch)
    first, _ = specs = site.specs()
    assert parent_of(first).text == f"branched from step 12 of {old} (lr 1e-06 → 0.1)"
    assert [spec.id for spec in specs] == [job["id"] for job in site.project.plan(*branch)]
    shutil.rmtree(site.ledger.store.run(old).root)
    assert list(saved_steps(site.ledger.store.run(first.id))) == [12]
    site.rollcall("cancel")
    assert "2 jobs to queue" in site.rollcall("submit", *branch)


def test_a_from_that_cannot_work_is_refused_before_the_queue(site):
    (old,) = site.train(JobResult("failed", "It broke."), steps=(6, 12))
    shutil.copytree(site.project.root / "model", site.project.root / "other")
    site.project.write("other/model.safetensors", b"other")
    for settings, words in {
        (f"from={old}@9",): f"test-master.yaml:11: from {old}@9: {old} has no checkpoint of step 9. The steps",
        (f"from={old}",): f"no trained model. The steps that it keeps are 6, 12. Name one, as in `{old}@12`",
        (f"from={'abcdef' * 2}",): "has no job abcdefabcdef",
        (f"from={old}@12", "steps=6"): "Set `steps` above 12",
        (f"from={old}@12", "precision=fp32"): "trained in bf16",
        (f"from={old}@12", "model=./other"): "began with the model ./model, not ./other",
    }.items():
        assert words in site.rollcall("submit", *(word for each in settings for word in ("--set", each)), status=1)
    assert list(site.ledger.jobs) == [old]


def test_a_chained_job_waits_for_its_parents_model(site):
    site.rollcall("submit")
    (old,) = site.specs()
    assert f"after {old.id}" in site.rollcall("submit", "--set", f"from={old.id}")
    (new,), store = site.specs(), site.ledger.store
    site.project.write(store.run(old.id).export / "model.safetensors", b"trained")
    inherit(store, new, parent_of(new))
    assert (store.run(new.id).start_model / "model.safetensors").read_bytes() == b"trained"


def test_a_job_that_only_evaluates_needs_a_held_out_set_and_no_data(site):
    assert "it has no `eval`" in site.rollcall("submit", "--set", "steps=0", status=1)
    site.project.edit("data: { path: prompts.jsonl }", "eval: { data: { path: prompts.jsonl } }")
    site.project.edit("steps: 24", "steps: 0")
    assert "1 job to queue" in site.rollcall("submit")
    site.finish(JobResult("succeeded", summary={"eval_last": 0.25}))
    assert "held-out reward 0.250" in site.rollcall("status", "*")
    assert "`data`" in site.rollcall("submit", "--set", "steps=3", status=1)
    assert "would idle" in site.rollcall("submit", "--set", "rollout-gpus=1", "--set", "tp=1", status=1)
