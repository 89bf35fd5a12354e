"""A runner's `on-sweep-end`."""

import pytest
from tests.support.feeders import Killed
from tests.support.sweeps import LOCAL, SLURM, wait_for

from rollcall.cluster.submit import endings

pytestmark = pytest.mark.slow
TELL = {"on-sweep-end": "tell me.sh"}
SCRIPT = 'echo "$ROLLCALL_SWEEP $ROLLCALL_OUTCOME: $ROLLCALL_SUMMARY" >>told; echo "$HF_TOKEN"; exit 3'


def told(project):
    return (project.root / "told").read_text().splitlines() if (project.root / "told").exists() else []


def test_on_this_machine_it_is_called_once_after_the_last_batch(project):
    project.write("tell me.sh", SCRIPT)
    project.environment["HF_TOKEN"] = token = "hf_" + "x" * 34
    project.configure(LOCAL | TELL, scenarios=[{"name": "a"}, {"name": "b", "after": "a"}], script=["fail=It broke"])
    project.rollcall("submit")
    wait_for(lambda: not list(project.runs.glob(".state/endings/*")), "the call")
    assert told(project) == ["sweep-1 failed: 1 failed, 1 blocked"]
    (log,) = project.runs.glob(".state/batches/*/sweep-end.log")
    assert "for sweep-1: exit status 3" in log.read_text() and token not in log.read_text()


def test_in_slurm_a_small_job_calls_it_however_the_jobs_end_and_again_after_a_retry(limited, site, monkeypatch):
    def die(*_):
        raise Killed

    site.project.write("tell me.sh", SCRIPT)
    limited.submit(None, SLURM | TELL, jobs=2)
    site.project.write("tell me.sh", "edited since")
    assert "Dependency=afterany:1 " in site.calls("scontrol update")[-1]
    limited.change(limited.rows("tiny-")[0], "NODE_FAIL")
    limited.feed()
    assert told(site.project) == []
    limited.change(limited.rows("tiny-")[0], "TIMEOUT")
    with monkeypatch.context() as patch:
        patch.setattr(endings, "run_to_the_end", die)
        limited.feed()
    limited.feed()
    assert (told(site.project), limited.rows("")) == (["sweep-1 failed: 2 lost"], [])

    site.rollcall("retry")
    site.rollcall("cancel")
    limited.feed()
    assert told(site.project)[1:] == ["sweep-1 cancelled: 2 cancelled"]


def test_a_missing_script_is_refused_and_a_refused_feeder_is_named(site):
    site.configure(SLURM | TELL)
    assert "tell me.sh does not exist. Correct `on-sweep-end`" in site.rollcall("submit", status=1)
    site.project.write("tell me.sh", SCRIPT)
    for number in (2, 3):
        (site.slurm / f"refuse-sbatch-{number}").touch()
    assert "`on-sweep-end` will not be called" in site.rollcall("submit")
