"""An id follows all that can change a job's result, and nothing else."""

import shutil

import pytest
from tests.support.project import MASTER, REVISION

from rollcall.registry.lock import Pin, write_lock
from rollcall.sweep import code


@pytest.fixture
def job(project):
    project.edit("steps: 24", "reward: rewards.main:score")
    project.write("rewards/main.py", "import json\nfrom . import helper\ndef score(completion, answer): return 1\n")
    project.write("rewards/helper.py", "WEIGHT = 1\n")
    project.write("rewards/unused.py", "")
    return lambda: project.submission().jobs[0]


def test_an_environments_code_is_part_of_the_job(project):
    project.edit("steps: 24", "environment: { class: 'game:Game' }")
    jobs = []
    for turns in (1, 2):
        project.write("game.py", f"from base import Game\nGame.turns = {turns}\n")
        jobs.append(project.submission().jobs[0])
    assert "game.py" in jobs[0].files
    assert jobs[0].spec.id != jobs[1].spec.id


def test_the_files_covered_are_listed(job):
    assert job().files == ("rewards/helper.py", "rewards/main.py", "prompts.jsonl")
    assert job().spec.model_revision == REVISION
    assert not job().provisional


@pytest.mark.parametrize(
    ("path", "old", "new", "part"),
    [
        (MASTER, "tp: 2", "tp: 1", "request"),
        (MASTER, "runner: node", "runner: cpu", "names"),
        ("prompts.jsonl", '"2"', '"3"', "inputs"),
        ("../hf/hub/models--org--tiny/refs/main", "1", "2", "inputs"),
        ("rewards/main.py", "return 1", "return 0", "files"),
        ("rewards/helper.py", "1", "2", "files"),
    ],
)
def test_what_changes_the_id(project, job, path, old, new, part):
    project.edit("launcher: none }", "launcher: none, gpus-per-node: 2 }", "configs/runners.yaml")
    before = job()
    project.edit(old, new, path)
    assert job().id != before.id
    then, now = (each.spec.provenance["identity"] for each in (before, job()))
    assert [name for name in then if then[name] != now[name]] == [part]


def test_the_kits_code_changes_the_id_alone(project, job, monkeypatch):
    files, before = code.kit_files(), job()
    assert {name.partition("/")[0] for name in files} == {"rollcall", "rollcall_runner", "rollcall_kernels"}
    monkeypatch.setattr(code, "kit_files", lambda: files | {"rollcall_kernels/new.py": project.root / MASTER})
    assert (job().id != before.id, job().identity.work) == (True, before.identity.work)


def test_what_does_not_change_the_id(project, job, tmp_path):
    before = job().id
    project.edit("slurm, launcher: none", "slurm, partition: other, launcher: none", "configs/runners.yaml")
    project.edit("v0.26.0", "v0.1.0  # this runner uses no container")
    project.write("rewards/unused.py", "x = 1")
    shutil.copytree(project.root, tmp_path / "moved")
    assert project.at(tmp_path / "moved").plan()[0]["id"] == before


def test_a_models_folder_counts_by_content(project):
    project.edit("org/tiny", "model")
    ids = []
    for byte in b"aab":
        project.write("model/model.safetensors", bytes([byte]) * 2**22)
        ids.append(project.plan()[0]["id"])
    assert ids[0] == ids[1] != ids[2]
    assert "provisional" not in ids[0]


def test_an_image_counts_by_digest_however_it_is_spelt(project):
    def job_id(image):
        return project.plan("--set", "runner=boxed", "--set", f"image={image}")[0]["id"]

    assert job_id("nvcr.io/nvidia/pytorch:20.12-py3").endswith("-provisional")
    assert job_id("nvcr.io/nvidia/pytorch:20.12-py3") == job_id("nvcr.io#nvidia/pytorch:20.12-py3")
    ids = []
    for digit in "12":
        write_lock(project.root, {"nvcr.io/nvidia/pytorch:20.12-py3": Pin(f"sha256:{digit * 64}", ("x86_64",))})
        ids += [job_id("nvcr.io/nvidia/pytorch:20.12-py3"), job_id("nvcr.io#nvidia/pytorch:20.12-py3")]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert "provisional" not in ids[0]


def test_a_job_written_twice_is_submitted_once(project):
    project.edit("tp: 2", "seed: [1, 1, 2]")
    assert [job.label for job in project.submission().jobs] == ["seed=1", "seed=2"]


def test_a_job_picked_by_where_keeps_what_tells_it_from_those_left_out(project):
    project.edit("tp: 2", "tp: 2, seed: [1, 2]")
    assert [job.label for job in project.submission(where=[("seed", "2"), ("tp", "2")]).jobs] == ["seed=2"]


def test_evaluation_data_counts_like_training_data(project):
    project.edit("steps: 24", "eval: { data: { path: held-out.jsonl } }")
    ids = set()
    for answer in "ab":
        project.write("held-out.jsonl", answer)
        (job,) = project.submission().jobs
        ids.add(job.id)
    assert (len(ids), job.files) == (2, ("prompts.jsonl", "held-out.jsonl"))
    project.edit("path: held-out.jsonl", "split: test")
    assert [finding["message"] for finding in project.check()] == ["the scenario lacks `eval.data` with a `path`."]
