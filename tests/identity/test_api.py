"""The Python API does what the commands do, but takes its answers as arguments and prints nothing."""

import io
import shutil
import subprocess
import sys

import pytest
from tests.support.project import KEY

import rollcall
from rollcall.sweep.code import kit_files


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def api(site, monkeypatch, capsys):
    """A terminal stands by to say yes, and must not be asked."""
    monkeypatch.setattr(sys, "stdin", Keyboard("y\n" * 9))
    yield rollcall.load(site.project.root)
    assert tuple(capsys.readouterr()) == ("", "")


def test_python_values_select_the_jobs_that_the_options_do(site, api):
    overrides = {"seed": range(3), "lr": [1e-6, 2e-5], "rollout.enforce-eager": True, "data.system-prompt": "a, b: c"}
    jobs = api.plan(KEY, overrides=overrides, where={"seed": (0, 2), "name": "first"})
    words = ["seed=[0,1,2]", "lr=[1e-6,2e-5]", "rollout.enforce-eager=true", "data.system-prompt=a, b: c"]
    planned = site.project.plan(*(f"--set={word}" for word in words), "--where=seed=0,2")
    assert len(jobs) == 4 and [job.id for job in jobs] == [job["id"] for job in planned]


def test_mistakes_are_user_errors(site, api, tmp_path):
    for call, complaint in [
        (lambda: rollcall.load(tmp_path / "nowhere"), "no such folder"),
        (lambda: api.plan("tyni"), "no entry matches"),
        (lambda: api.plan(overrides={"stepz": 1}), "steps"),
        (lambda: api.plan(configs="other.yaml"), "other.yaml: there is no such file"),
        (api.results, "Nothing has been submitted"),
    ]:
        with pytest.raises(rollcall.UserError, match=complaint):
            call()
    site.project.edit("steps: 24", "stepz: 24")
    for call in (api.plan, api.submit):
        with pytest.raises(rollcall.Blocked, match=r"test-master.yaml:13: \[schema\].*stepz") as caught:
            call()
        assert caught.value.findings[0] in api.check(offline=True)


@pytest.mark.slow
def test_repeating_and_cancelling_work_each_take_their_argument(site, api):
    first = api.submit()
    site.finish()
    assert [(each.id, each.state) for each in api.wait(first.name)] == [(first.queued[0], "succeeded")]
    site.project.edit("1", "0", "key.json")
    with pytest.raises(rollcall.UserError, match=r"key\.json has changed"):
        api.submit()
    kept = api.submit(keep_finished=True)
    assert (kept.jobs, kept.queued, [each.state for each in api.results()]) == (first.jobs, [], ["outdated"])

    api.submit(rerun_outdated=True)
    with pytest.raises(TimeoutError):
        api.wait(timeout=0)
    site.project.append("prompts.jsonl", '{"prompt": "2 + 2?", "answer": "4"}\n')
    assert any("--cancel-superseded" in note for note in api.submit(rerun_outdated=True).notes)
    assert site.queued() == 2
    api.submit(cancel_superseded=True)
    assert site.queued() == 1
    assert [each.state for each in api.cancel()] == ["cancelled"]
    assert (len(api.retry().queued), site.queued()) == (1, 1)


@pytest.mark.slow
def test_a_budget_and_a_refusal_by_slurm_are_raised(site, api):
    site.project.edit(
        "launcher: none, gpus-per-node: 8",
        "launcher: none, gpus-per-node: 8, gpu-hour-budget: 1",
        "configs/runners.yaml",
    )
    with pytest.raises(rollcall.UserError, match="gpu-hour-budget"):
        api.submit()
    assert not site.ledger.sweeps
    (site.slurm.folder / "refuse-sbatch-1").touch()
    with pytest.raises(rollcall.UserError, match="not queued: 1 job"):
        api.submit(yes=True)
    assert (len(api.submit(yes=True).queued), site.queued()) == (1, 1)


def test_a_jobs_code_imports_without_the_api(tmp_path):
    for name, source in kit_files().items():
        if name.startswith("rollcall/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, tmp_path / name)
    code = "import rollcall.fit.limits; from rollcall import spec, UserError; print(spec.__file__)"
    found = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path, text=True)
    assert found.startswith(str(tmp_path))


def test_the_command_starts_without_the_api():
    code = "import sys, rollcall.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in modules if name.startswith(("rollcall.api", "rollcall.cluster"))] == []
