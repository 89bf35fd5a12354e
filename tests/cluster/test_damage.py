"""A damaged file affects only its job, and our advice on it works. A runs folder may move."""

import json
import shutil

import pytest
from tests.support.sweeps import SLURM, SweepProject

from rollcall.spec import FIX_RUN

pytestmark = pytest.mark.slow
GARBAGE = [b"", b"\0" * 512, b"[]", b'{"version": 1}', b'{"version": 7}', b"\xff{", b"[" * 100_000]


def states(site):
    output = site.rollcall("status", "--json", "*", status=None)
    return [job["state"] for job in json.loads(output.splitlines()[0])]


def finish(site, jobs=1, **settings):
    """The first job's folder."""
    site.configure(SLURM, jobs=jobs, **settings)
    site.rollcall("submit")
    assert [site.start_task(1, index=index).wait(100) for index in range(jobs)] == [0] * jobs
    site.end(1)
    return site.project.runs / site.queued_job_ids()[0]


def test_no_damaged_state_file_stops_a_command_or_repeats_a_finished_job(site):
    folder = finish(site, jobs=2)
    state = site.project.runs / ".state"
    files = [folder / "attempt.json", folder / "metrics.jsonl", folder / "logs/attempts/claims/1"]
    for path in [*files, *state.glob("batches/*/*.json"), *state.glob("ledger/*")]:
        whole = path.read_bytes()
        for garbage in (each for each in GARBAGE if b"7" not in each or not path.is_relative_to(state)):
            path.write_bytes(garbage)
            assert states(site) == ["succeeded"] * 2, (path, garbage[:20])
            assert "Nothing to queue" in site.rollcall("retry", "*"), (path, garbage[:20])
        path.write_bytes(whole)


def test_a_damaged_result_fails_only_its_job_and_a_retry_keeps_the_model(site):
    folder = finish(site, jobs=2)
    site.project.write(folder / "checkpoints/hf/model.safetensors", "trained")
    one_digit = (folder / "result.json").read_bytes().replace(b"0.5", b"0.9")
    for garbage in (*GARBAGE, one_digit):
        (folder / "result.json").write_bytes(garbage)
        assert states(site) == ["failed", "succeeded"]
    output = site.rollcall("status", folder.name, status=1)
    assert "failed (damaged)" in output and "`rollcall retry`" in output and "0.9" not in output

    site.rollcall("retry")
    assert site.start_task(2).wait(100) == 0
    assert (states(site), site.project.steps(folder.name)) == (["succeeded"] * 2, [0, 1, 2])
    assert (folder / "checkpoints/hf-earlier-1/model.safetensors").read_text() == "trained"


def test_the_advice_on_a_damaged_run_works(site):
    folder = finish(site)
    (folder / "spec.json").write_text("{")
    assert "remove the job's result.json and `rollcall retry`" in FIX_RUN
    (folder / "result.json").unlink()
    site.rollcall("retry")
    assert site.start_task(2).wait(100) == 0
    assert states(site) == ["succeeded"]
    site.rollcall("verify", str(folder))


def test_the_advice_on_a_damaged_batch_works(site):
    site.configure(SLURM)
    site.rollcall("submit")
    next(site.project.runs.glob(".state/batches/*/batch.json")).write_text("{")
    site.end(1, "FAILED")
    assert "`rollcall submit --rerun-failed`" in site.rollcall("retry", status=1)
    site.rollcall("submit", "--rerun-failed")
    assert (site.start_task(2).wait(100), states(site)) == (0, ["succeeded"])


@pytest.mark.parametrize("moved", ["runs", "project"])
def test_a_moved_folder_can_be_retried(tmp_path, moved):
    project = SweepProject(tmp_path / "project")
    project.write("rewards.py", "def score(completion, answer): return float(open('bonus').read())")
    project.write("bonus", "0.25")
    project.configure(script=["fail=It broke."], reward="rewards:score").rollcall("run", status=1)
    old = project.runs if moved == "runs" else project.root
    new = shutil.move(old, tmp_path / "elsewhere")
    if moved == "runs":
        project.runs, project.environment["ROLLCALL_RUNS"] = new, str(new)
    else:
        project.root, project.runs = new, new / "runs"
    project.write(project.runs / project.jobs()[0]["id"] / "go", "")
    assert "0.250 at last" in project.rollcall("retry", "--wait")
    assert not old.exists()
