"""Which jobs go on from which checkpoints, and what the user is asked."""

import json
import shutil

import pytest
from tests.support.project import MASTER

from rollcall.spec import JobResult
from rollcall.spec.lineage import parent_of

pytestmark = pytest.mark.slow
FAILED = JobResult("failed", "It broke.")


def parents(site):
    return [(link := parent_of(spec)) and (link.how, link.job, link.step) for spec in site.specs()]


def test_more_steps_go_on_unasked_with_files_of_their_own(site):
    (old,) = site.train(steps=(12, 24))
    assert f"from step 24 of {old} (steps 24 → 48)" in site.rollcall("submit", "--set", "steps=48")
    assert parents(site) == [("extended", old, 24)]
    assert site.specs()[0].id == site.project.plan("--set", "steps=48")[0]["id"]
    shutil.rmtree(site.ledger.store.run(old).root)
    own = site.ledger.store.run(site.specs()[0].id)
    assert sorted(path.name for path in own.checkpoints.glob("step-*")) == ["step-000012", "step-000024"]
    assert site.states() == ["pending"] and "Nothing to queue" in site.rollcall("submit", "--set", "steps=48")


def test_fewer_steps_go_on_from_the_checkpoint_before_and_other_seeds_from_none(site):
    (old,) = site.train(steps=(12, 24))
    site.rollcall("submit", "--set", "steps=[6,18]", "--set", "seed=[0,1]")
    assert parents(site) == [None, None, ("extended", old, 12), None]


def test_more_steps_wait_for_a_shorter_run_that_has_yet_to_end(site):
    site.rollcall("submit")
    (old,) = site.specs()
    assert f"after {old.id}" in site.rollcall("submit", "--set", "steps=48")
    assert parents(site) == [("extended", old.id, None)]


@pytest.mark.parametrize("setting", ["on-failure=skip", "reward-timeout=900", "save-interval=5"])
def test_what_cannot_change_a_result_needs_no_question(site, setting):
    (old,) = site.train(FAILED)
    site.rollcall("submit", "--set", setting)
    assert parents(site) == [("extended", old, 3)]


def test_a_timeout_matters_where_samples_were_skipped(site):
    site.project.edit("steps: 24", "steps: 24\n      on-failure: skip")
    site.train(FAILED)
    assert "Pass --continue" in site.rollcall("submit", "--set", "reward-timeout=900", status=1)


def test_more_steps_matter_to_a_reward_that_reads_them(site):
    site.project.write("rewards.py", "def score(completions, trainer_state): return [1 / trainer_state.max_steps]\n")
    site.train(steps=(24,))
    assert "Pass --continue" in site.rollcall("submit", "--set", "steps=48", status=1)


def test_an_arm_is_never_a_copy_of_another(site):
    site.train(steps=(24,))
    site.rollcall("submit", "--set", "save-interval=[1,2]")
    assert parents(site) == [None, None]


@pytest.mark.parametrize(
    ("change", "edit"),
    [
        ("rewards.py changed", ("return", "return 1 -", "rewards.py")),
        ("max-tokens-per-gpu 8192 → 4096", ("tp: 2", "tp: 2, max-tokens-per-gpu: 4096")),
        ("tp 2 → 1", ("tp: 2", "tp: 1")),
    ],
)
def test_an_edit_is_asked_about_once(site, change, edit):
    (old,) = site.train(FAILED)
    site.project.edit(*edit)
    assert f"from step 3 of {old} ({change})" in site.rollcall("submit", status=1)
    site.rollcall("submit", typed="y\n")
    assert parents(site) == [("continued", old, 3)]
    assert site.specs()[0].id != site.project.plan()[0]["id"]
    site.rollcall("cancel")
    site.rollcall("submit")
    assert (site.queued(), len(site.ledger.jobs)) == (1, 2)
    site.finish()
    assert "Nothing to queue" in site.rollcall("submit", "--yes")
    site.rollcall("submit", "--from-start")
    assert parents(site) == [None] and "Nothing to queue" in site.rollcall("submit")


def test_yes_never_continues(site, upgrade):
    (old,) = site.train(steps=(24,))
    upgrade()
    assert "Pass --continue" in site.rollcall("submit", "--set", "steps=48", "--keep-finished", status=1)
    assert "Only --continue" in site.rollcall("submit", "--set", "steps=48", "--yes")
    assert parents(site) == [None]
    site.rollcall("cancel")
    assert "(steps 24 → 48; Rollcall's code changed)" in site.rollcall("submit", "--set", "steps=48", "--continue")
    assert parents(site) == [("continued", old, 24)]


def test_finished_work_another_model_and_an_old_failure_are_not_offered(site):
    site.train(FAILED)
    site.project.edit("tp: 2", "tp: 2, lr: 0.1")
    site.train(steps=(12, 24), flags=["--from-start"])
    site.rollcall("submit", "--set", "lr=0.2")
    site.project.write("model/model.safetensors", b"other")
    site.rollcall("submit", "--set", "steps=48", "--continue")
    assert parents(site) == [None]


def test_each_arm_goes_on_from_its_own_work(site):
    site.project.edit("tp: 2", "tp: 2, lr: [0.1, 0.2]")
    first, second = site.train(FAILED)
    shutil.rmtree(site.ledger.store.run(first).checkpoints)
    site.project.edit("tp: 2", "tp: 2, recompute: true")
    site.rollcall("submit", "--where", "lr=0.1")
    site.rollcall("submit", "--continue")
    assert parents(site) == [None, ("continued", second, 3)]


def test_a_gate_that_others_wait_for_is_not_made_hopeless(site):
    gate = "gate: { kind: kernel, baseline: { logp: native }, candidate: { logp: fused } }"
    site.project.edit("steps: 24", f"steps: 24\n      {gate}")
    site.project.edit("tp: 2", "tp: 2, logp: [native, fused]")
    first, _ = site.train(FAILED)
    site.project.edit("tp: 2", "tp: 2, recompute: true")
    assert "would need `steps: 27`" in site.rollcall("submit", "--continue", "--dry-run")
    assert "would" not in site.rollcall("submit", "--continue", "--dry-run", "--set", "steps=27")
    assert "it needs 27 steps" in site.rollcall("submit", "--dry-run", "--set", f"from={first}@3")
    shutil.rmtree(site.ledger.store.run(first).checkpoints)
    assert "which its gate refuses" in site.rollcall("submit", "--continue", "--dry-run")
    site.project.append(MASTER, "    - { after: first, data: { path: prompts.jsonl }, search-space: [{ gpus: 1 }] }\n")
    assert "so they do not continue" in site.rollcall("submit", "--continue")
    assert parents(site) == [None] * 3


def test_an_old_checkpoint_is_refused_for_another_layout_before_the_queue(site):
    (old,) = site.train(FAILED)
    (site.ledger.store.run(old).checkpoints / "step-000003/progress.json").write_text(json.dumps({"version": 2}))
    assert "for one `tp` only" in site.rollcall("submit", "--continue", "--set", "tp=1", status=1)
    site.rollcall("submit", "--continue", "--set", "gpus=4")
    assert parents(site) == [("continued", old, 3)]
