"""No history of submits, kills, cancels and lying or failing Slurm commands loses or doubles a job."""

import pytest
from tests.support.histories import JOBS, STEPS, World

from rollcall.cluster.state import lease
from rollcall.spec import claims


def check(folder, seed):
    with pytest.MonkeyPatch.context() as monkeypatch:
        world = World(folder / str(seed), seed, monkeypatch.setattr)
        try:
            world.live(events=40)
            states = world.settle()
            if world.crashes:
                raise world.crashes[0]
            assert [world.steps(job) for job in JOBS] == [[*range(STEPS)]] * len(JOBS), "each step is made once"
            assert (states, sorted(world.results)) == (["succeeded"] * len(JOBS), [job.id for job in JOBS])
        except Exception:
            print(f"The history of seed {seed}:", *world.story, sep="\n")
            raise
        finally:
            world.close()


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 1020), marks=pytest.mark.slow)], ids=len)
def test_no_history_loses_or_doubles_a_job(tmp_path, seeds):
    for seed in seeds:
        check(tmp_path, seed)


def test_the_histories_double_a_job_when_claims_are_ignored(tmp_path, monkeypatch):
    for module in (claims, lease):
        monkeypatch.setattr(module, "holds_claim", lambda folder, name: True)
    with pytest.raises(AssertionError, match="each step is made once"):
        for seed in range(1000):
            check(tmp_path, seed)
