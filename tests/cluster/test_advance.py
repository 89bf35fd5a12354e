"""`advance`, called as a compute node would: with the runs folder alone."""

import pytest
from tests.support.sweeps import SLURM, gated

from rollcall.cluster.advance import advance
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store

pytestmark = pytest.mark.slow


def advanced(site):
    """Returns the number of jobs that it queues."""
    ledger = Ledger(Store(site.project.runs))
    return sum(len(batch.specs) for batch, _ in advance(ledger, list(ledger.jobs.values())).queued)


def state_files(site):
    return set(site.project.runs.glob(".state/ledger/*")) | set(site.project.runs.glob(".state/batches/*/*.json"))


def test_refused_jobs_are_queued_once_and_cancelled_ones_never(site):
    site.configure(SLURM, jobs=3)
    (site.slurm / "refuse-sbatch-1").touch()
    site.rollcall("submit", status=1)
    assert (advanced(site), len(site.queue())) == (3, 3)
    before = state_files(site)
    assert (advanced(site), state_files(site)) == (0, before)
    site.rollcall("cancel")
    assert advanced(site) == 0


@pytest.mark.parametrize("passing", [True, False])
def test_a_promotion_whose_gates_jobs_were_refused_follows_them_if_the_gate_passes(site, passing):
    site.configure(SLURM, scenarios=gated(passing))
    (site.slurm / "refuse-sbatch-1").touch()
    site.rollcall("submit", status=1)
    assert (advanced(site), advanced(site)) == (2, 0)
    assert [site.start_task(2, index=index).wait(100) for index in (0, 1)] == [0, 0]
    site.end(2)
    assert (advanced(site), advanced(site)) == (int(passing), 0)
    assert site.project.states()[0] == ("pending" if passing else "blocked")


def test_a_gate_is_judged_only_once_its_jobs_have_ended(site):
    site.configure(SLURM, scenarios=gated(passing=True))
    site.rollcall("submit")
    assert (advanced(site), list(site.project.runs.glob(".state/batches/*/verdict.json"))) == (0, [])
    assert [site.start_task(1, index=index).wait(100) for index in (0, 1)] == [0, 0]
    site.end(1)
    assert advanced(site) == 0
    assert site.start_task(3).wait(100) == 0, "the promotion starts on that verdict, without the judge's job"


def test_jobs_that_were_cancelled_while_refused_or_blocked_stay_cancelled(site):
    site.configure(SLURM, scenarios=gated(passing=True))
    (site.slurm / "refuse-sbatch-1").touch()
    site.rollcall("submit", status=1)
    assert "Cancelled 3 jobs" in site.rollcall("cancel")
    assert (advanced(site), site.project.states()) == (0, ["cancelled"] * 3)
