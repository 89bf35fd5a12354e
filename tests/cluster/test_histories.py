"""No history of submits, kills, cancels and lying or failing Slurm commands loses or doubles a job."""

import pytest
from tests.support.histories import STEPS, Race, World

from rollcall.cluster.state import lease
from rollcall.spec import claims


def check(folder, seed, kind=World):
    with pytest.MonkeyPatch.context() as monkeypatch:
        world = kind(folder / str(seed), seed, monkeypatch.setattr)
        try:
            world.live(events=40)
            states = world.settle()
            if world.crashes:
                raise world.crashes[0]
            finished = [job.id for job, state in zip(world.jobs, states, strict=True) if state == "succeeded"]
            for job in world.jobs:
                ends = Race.rungs if kind is Race and job.id not in finished else [STEPS]
                assert world.steps(job) in [[*range(end)] for end in ends], "each step is made once"
            assert set(states) <= ({"succeeded", "outranked"} if kind is Race else {"succeeded"})
            assert sorted(world.results) == finished and world.jobs[-1].id in finished
        except Exception:
            print(f"The history of seed {seed}:", *world.story, sep="\n")
            raise
        finally:
            world.close()


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 1020), marks=pytest.mark.slow)], ids=len)
def test_no_history_loses_or_doubles_a_job(tmp_path, seeds):
    for seed in seeds:
        check(tmp_path, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.long)], ids=len)
def test_no_history_of_a_halving_strands_an_arm_or_stops_the_best(tmp_path, seeds):
    for seed in seeds:
        check(tmp_path, seed, Race)


def test_the_histories_double_a_job_when_claims_are_ignored(tmp_path, monkeypatch):
    for module in (claims, lease):
        monkeypatch.setattr(module, "holds_claim", lambda folder, name: True)
    with pytest.raises(AssertionError, match="each step is made once"):
        for seed in range(1000):
            check(tmp_path, seed)
