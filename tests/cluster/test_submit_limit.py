"""A sweep larger than the site's submit limit drains by itself. The feeder's runs are calls in this process."""

import pytest
from tests.support.feeders import Killed
from tests.support.sweeps import SLURM, gated

from rollcall.cluster import feeding
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.submit import executors

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("limit", "runner"), [(5, SLURM), (None, SLURM | {"max-submit": 5})], ids=["found", "given"])
def test_a_sweep_over_the_limit_drains_and_stays_one_sweep(limited, site, limit, runner):
    assert "holds back 5 jobs" in limited.submit(limit, runner, jobs=9)
    assert (len(limited.rows("tiny-")), limited.states()) == (4, {"pending": 9})
    assert "Dependency=afterany:2_0?afterany:2_1?afterany:2_2?afterany:2_3 " in site.calls("scontrol update")[-1]
    assert "held back by the submit limit" in site.rollcall("status")
    assert "Nothing to queue" in site.rollcall("submit")
    assert list(limited.drain().values()) == [1] * 9
    assert (limited.states(), limited.rows("")) == ({"lost": 9}, [])
    assert "sweep-1" in site.rollcall("status", "nonsense", status=1)


def test_a_sweep_within_the_limit_needs_no_feeder(limited, site):
    limited.submit(5, jobs=5)
    assert (len(site.calls("sbatch")), len(limited.rows("tiny-"))) == (1, 5)


def test_with_two_places_the_feeder_requeues_itself(limited):
    limited.submit(2, jobs=3)
    assert list(limited.drain().values()) == [1] * 3


def test_a_full_queue_is_explained_and_the_next_submit_goes_on(limited, site):
    site.project.write(site.slurm / "queue", "".join(f"my|own|N/A|9{n}|RUNNING|1:00|None\n" for n in range(3)))
    assert "no room for them" in limited.submit(None, SLURM | {"max-submit": 3}, status=1, jobs=3)
    assert limited.states() == {"unsubmitted": 3}
    limited.change(site.queue()[0], "COMPLETED")
    assert "holds back 3 jobs" in site.rollcall("submit")


def test_a_refusal_for_another_cause_is_shown_and_leaves_no_feeder(limited, site):
    (site.slurm / "refuse-sbatch-2").touch()
    assert "refused for the test" in limited.submit(3, status=1, jobs=4)
    assert (limited.states(), site.queue()) == ({"unsubmitted": 4}, [])


@pytest.mark.parametrize("moment", ["queue_jobs", "confirm"])
def test_a_feeder_that_is_killed_doubles_and_strands_nothing(limited, monkeypatch, moment):
    def die(*_):
        raise Killed

    limited.submit(4, jobs=6)
    for row in limited.rows("tiny-"):
        limited.change(row, "FAILED")
    with monkeypatch.context() as patch:
        patch.setattr(executors if moment == "queue_jobs" else BatchFolder, moment, die)
        limited.feed()
    assert list(limited.drain().values()) == [1] * 6


def test_a_feeder_outlasts_refusals_but_not_for_ever(limited, site, monkeypatch):
    monkeypatch.setattr(feeding, "MOST_FAILED_RUNS", 2)
    limited.submit(4, jobs=5)
    for row in limited.rows("tiny-"):
        limited.change(row, "FAILED")
    for number in (4, 6):  # the odd ones are the feeder's next runs
        (site.slurm / f"refuse-sbatch-{number}").touch()
        limited.feed()
        assert limited.states()["pending"] == 2
    limited.feed()
    assert (limited.states()["unsubmitted"], limited.rows("")) == (2, [])


def test_cancelled_jobs_are_never_queued_even_by_a_feeder_that_had_looked(limited, site, monkeypatch):
    append = Ledger.append

    def cancel_first(ledger, jobs, batches, *rest):
        if batches:
            monkeypatch.setattr(Ledger, "append", append)
            site.rollcall("cancel", *(spec.id for spec in batches[0][1].specs[:1]))
        return append(ledger, jobs, batches, *rest)

    limited.submit(4, jobs=5)
    monkeypatch.setattr(Ledger, "append", cancel_first)
    assert (len(limited.drain()), limited.states()) == (4, {"lost": 4, "cancelled": 1})


def test_cancel_takes_the_feeder_out_and_retry_brings_it_back(limited, site):
    limited.submit(4, jobs=5)
    assert "Cancelled 5 jobs" in site.rollcall("cancel")
    assert (limited.states(), site.queue()) == ({"cancelled": 5}, [])
    assert "holds back 2 jobs" in site.rollcall("retry")


def test_further_arrays_keep_to_max_parallel(limited):
    limited.submit(6, SLURM | {"max-parallel": 2}, jobs=9)
    for row in limited.rows("tiny-")[:4]:
        limited.change(row, "FAILED")
    limited.feed()
    assert len(limited.rows("tiny-")) == 2


@pytest.mark.parametrize("passing", [True, False])
def test_a_promotion_takes_no_place_until_its_gate_has_passed(limited, site, passing):
    limited.submit(3, scenarios=gated(passing))
    assert "waiting for pregate" in site.rollcall("status")
    assert [site.start_task(2, index=index).wait(100) for index in (0, 1)] == [0, 0]
    site.end(2)
    limited.feed()
    assert limited.states() == {"succeeded": 2, "pending" if passing else "blocked": 1}
    assert (len(limited.rows("tiny-")), limited.rows("feed-")) == (int(passing), [])
    if not passing:
        (site.slurm / "max-submit").write_text("1")
        assert "The gate says fail" in site.rollcall("submit", status=1)
        assert not limited.rows("")
