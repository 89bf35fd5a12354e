import json
import os
import shutil

import pytest
from tests.support.runs import step_rows, write_run
from tests.support.sweeps import SweepProject

SECRET = "hf_" + "s3cr3t" * 6


@pytest.fixture
def bundle(tmp_path):
    files = {"samples/step-000000.jsonl": [{"reward": 1}], "logs/job.log": ["begun"], "logs/vllm.log": ["up"]}
    return write_run(tmp_path / "made/job", {}, step_rows(2), files)


def audit(project, folder):
    outcome = project.run("verify", "--json", str(folder))
    (found,) = json.loads(outcome.out)
    assert outcome.status == (not found["intact"])
    return {kind: found[kind] for kind in ("changed", "missing", "added") if found[kind]}


def test_a_bundle_verifies_after_a_move(project, bundle, tmp_path):
    (bundle / "checkpoints/step-000002").mkdir(parents=True)
    (bundle / "checkpoints/step-000002/weights").touch()
    outcome = project.run("verify", shutil.move(bundle, str(tmp_path / "elsewhere")))
    assert outcome.status == 0
    assert "all 6 files match" in outcome.out


def test_each_changed_missing_and_added_file_is_named(project, bundle):
    (bundle / "metrics.jsonl").write_text((bundle / "metrics.jsonl").read_text().replace("1", "2", 1))
    (bundle / "logs/job.log").write_text('"Begun"\n')
    (bundle / "samples/step-000000.jsonl").unlink()
    (bundle / "samples/.hidden").touch()
    (bundle / "link").symlink_to("/")
    os.mkfifo(bundle / "pipe")
    assert audit(project, bundle) == {
        "changed": ["logs/job.log", "metrics.jsonl"],
        "missing": ["samples/step-000000.jsonl"],
        "added": ["link", "pipe", "samples/.hidden"],
    }
    assert "  missing  samples/step-000000.jsonl\n" in project.run("verify", str(bundle)).out


def test_an_edited_manifest_shows_and_leads_nowhere_else(project, bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"]["../job/spec.json"] = manifest["files"]["spec.json"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert audit(project, bundle) == {"changed": ["manifest.json"], "missing": ["../job/spec.json"]}


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "has no manifest.json"), ("{", "is not JSON"), ("{}", "no inventory"), ('{"version": 9}', "is newer")],
)
def test_a_folder_without_a_usable_manifest(project, bundle, tmp_path, content, words):
    if content:
        (tmp_path / "manifest.json").write_text(content)
    outcome = project.run("verify", str(tmp_path), str(bundle))
    assert outcome.status == 1
    assert words in outcome.err
    assert "files match" in outcome.out


@pytest.mark.slow
def test_a_submitted_job_leaves_a_closed_bundle_without_secrets_that_submits_the_same_job(tmp_path):
    project = SweepProject(tmp_path / "project", environment={"HF_TOKEN": SECRET})
    project.write("mine.py", "import os\ndef score(*_):\n    print(os.environ['HF_TOKEN'])\n    return 0.25\n")
    project.configure(reward="mine:score", eval={"data": {"path": "data.jsonl"}}, lr=1e-6, time_limit="90m")
    project.rollcall("run")
    (job,) = project.jobs()
    bundle = shutil.move(project.runs / job["id"], tmp_path / "bundle")
    shutil.rmtree(project.runs)

    assert "*" * len(SECRET) in (bundle / "logs/job.log").read_text()
    holders = [path.name for path in bundle.rglob("*") if path.is_file() and SECRET in path.read_text()]
    assert holders == ["starts.jsonl"]  # the scripted runner's record of its environment
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert (manifest["return_code"], manifest["submitted_with"][-1], len(manifest["lock"])) == (0, "run", 64)

    assert "It also needs the model ./model" in project.rollcall("verify", bundle, "--unpack", tmp_path / "again")
    (tmp_path / "again/model").mkdir()
    project.root = tmp_path / "again"
    project.rollcall("run")
    assert [(each["id"], each["reward"]) for each in project.jobs()] == [(job["id"], 0.25)]

    with (bundle / "logs/job.log").open("a") as log:
        log.write("one more line\n")
    assert "changed  logs/job.log" in project.rollcall("verify", bundle, status=1)


@pytest.mark.slow
def test_a_killed_runner_leaves_a_bundle_too_without_a_target_or_a_secret(tmp_path):
    project = SweepProject(tmp_path / "project", environment={"MY_PASSWORD": "runner has started"})
    project.configure(script=["die=SIGKILL"], reward="mine:score")
    project.write("mine.py", f"KEY = '{SECRET}'\ndef score(*_):\n    return 0\n")
    (planned,) = json.loads(project.rollcall("plan", "--json"))
    project.write(f"runs/.targets/{planned['id']}.trainer-0.json", "[]")
    project.rollcall("run", status=1)
    bundle = project.runs / planned["id"]
    project.rollcall("verify", bundle)
    assert json.loads((bundle / "manifest.json").read_text())["return_code"] == -9
    assert [path.name for path in (bundle / "inputs").iterdir()] == ["data.jsonl"]
    for name in ("result.json", "attempt.json", "logs/job.log"):
        assert f"the scripted {'*' * 18}" in (bundle / name).read_text()
    assert not list((project.runs / ".targets").iterdir())
