"""`halving` on this machine, and against stand-ins for Slurm's commands."""

import json
import math

import pytest
from benchmarks.halving import simulate
from tests.support.feeders import Killed
from tests.support.races import NEXT_STAGE, SCORED, race
from tests.support.sweeps import LOCAL, SLURM

from rollcall.cluster.state.failures import failure
from rollcall.cluster.state.halvings import Halving
from rollcall.cluster.submit import executors
from rollcall.spec import JobResult
from rollcall.spec.settings import HalvingSettings
from rollcall.sweep.survivors import places_for, score_of

pytestmark = pytest.mark.slow


class Race:
    """Stands in for the nodes too: it writes what a job leaves behind, which costs no process."""

    def __init__(self, limited):
        self.site, self.slurm = limited.site, limited

    def submit(self, *arguments, limit=None, steps=6, **scenario):
        if limit:
            (self.site.slurm / "max-submit").write_text(str(limit))
        self.site.configure(SLURM, scenarios=[race(**scenario)], **SCORED | {"steps": steps})
        return self.site.rollcall("submit", *arguments)

    def jobs(self):
        """Gives the jobs by their `lr`, or by that and their seed."""
        jobs = json.loads(self.site.rollcall("status", "--json", status=None))
        return {" ".join(word.partition("=")[2] for word in sorted(job["label"].split()[1:])): job for job in jobs}

    def states(self):
        return {name: job["state"] for name, job in self.jobs().items()}

    def queued(self):
        ids = {self.site.project.job_id(*row.split("|")[:2]): row for row in self.slurm.rows("tiny-")}
        return {name: ids[job["id"]] for name, job in self.jobs().items() if job["id"] in ids}

    def reach(self, step, scores):
        """Each of these jobs pauses or finishes there with its score, or fails with the kind given in its place."""
        queued, jobs = self.queued(), self.jobs()
        for name, score in scores.items():
            folder, has_failed = self.site.project.runs / jobs[name]["id"], isinstance(score, str)
            folder.mkdir(exist_ok=True)
            metrics = folder / "metrics.jsonl"
            rows = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
            rows += [{"step": each, "perf/step_s": 900} for each in range(len(rows), step - has_failed)]
            rows[-1] |= {} if has_failed or score is None else {"eval/reward_mean": score}
            metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
            attempt = {"batch": queued[name].split("|")[0].rpartition("-")[2], "state": "paused", "paused_at": step}
            attempt |= {"log_start": 0, "stage": None, "stalls": 0, "furthest_step": 0, "failure": None, "rung": step}
            attempt |= {"version": 1, "process": {"host": "node", "pid": 1, "birth": None}}
            if has_failed or step == jobs[name]["steps"]:
                attempt |= {"state": "failed" if has_failed else "succeeded", "step": len(rows), "reward": None}
                attempt |= {"slurm_id": None, "failure": failure(score, "It broke.") if has_failed else None}
                JobResult(attempt["state"]).write(folder / "result.json")
            (folder / "attempt.json").write_text(json.dumps(attempt))
            self.slurm.change(queued[name], "COMPLETED")

    def then(self, step, scores):
        """Also runs the feeder, and returns the jobs that are then in the queue."""
        self.reach(step, scores)
        self.slurm.feed()
        return sorted(self.queued())


@pytest.fixture
def arms(limited):
    return Race(limited)


def test_the_stated_sweep_ends_on_one_of_its_best_two_arms_for_a_third_of_the_hours():
    outcome = simulate(HalvingSettings({"at": [20, 40, 80]}), trials=1000)
    assert outcome.ends_on_best_two >= 0.9 and outcome.share_with_restarts <= 0.35


def test_the_places_and_a_training_score():
    assert [places_for(HalvingSettings({"keep": keep}), n) for keep, n in ((0.5, 5), (0.28, 25), (0.9, 2))] == [3, 7, 1]
    rule = HalvingSettings({"metric": "train/loss"})
    assert score_of(rule, [{"train/loss": loss} for loss in range(10)]) == 8.5


def test_on_this_machine_the_best_arm_wins_and_the_next_stage_begins_with_its_model(project):
    scenarios = [race(rates=(0.1, 0.3), seeds=(0, 1), at=[2]), NEXT_STAGE]
    output = project.configure(LOCAL | {"max-parallel": 4}, scenarios=scenarios, **SCORED).rollcall("run")
    assert "2 outranked, 3 succeeded" in output
    *jobs, stage = project.jobs()
    assert [(job["state"], job["step"]) for job in jobs] == [("outranked", 2)] * 2 + [("succeeded", 6)] * 2
    assert jobs[0]["reason"] == "ranked 2 of 2 at step 2, with 0.105" and jobs[2]["reason"].startswith("winner")
    assert project.steps(jobs[2]["id"]) == [*range(6)]
    assert project.starts(stage["id"])[0]["model"] == jobs[2]["id"], "the winner's job with the same seed"


def test_no_job_is_in_slurm_while_it_waits_and_only_the_best_go_on(arms, site):
    arms.submit()
    assert "Dependency=afterany:2 " in site.calls("scontrol update")[-1], "the feeder wakes once, at the array's end"
    assert arms.then(2, {"0.1": 0.5, "0.2": 0.1, "0.3": 0.7}) == ["0.4"]
    assert arms.jobs()["0.1"]["reason"] == "paused until the arms are ranked"
    assert "Nothing to queue" in site.rollcall("submit") + site.rollcall("retry")
    assert arms.then(2, {"0.4": 0.2}) == ["0.1", "0.3"]
    assert arms.then(4, {"0.1": 0.9, "0.3": 0.8}) == ["0.1"]
    assert "No job of sweep-1 is the winner of a halving" in site.rollcall("status", "winner", status=None)
    assert (arms.then(6, {"0.1": 0.95}), arms.slurm.rows("feed-")) == ([], [])
    assert [job["label"] for job in json.loads(site.rollcall("status", "winner", "--json"))] == ["race lr=0.1"]
    assert "Left as they are: 3 outranked, 1 succeeded" in site.rollcall("submit")
    assert "Nothing to queue" in site.rollcall("retry", "lr=0.2")
    assert [job["done"] for job in json.loads(site.rollcall("plan", "--json"))] == [True] * 4

    site.rollcall("report", "-o", str(site.project.root / "report"))
    for name in ("report.md", "report.html"):
        text = (site.project.root / "report" / name).read_text()
        assert "The winner is race lr=0.1. 3 of 4 arms stopped early, which saved 10 of 24 steps (42%)" in text
        assert "about 2.50 GPU-hours" in text and "stopped at step 4" in text


def test_seeds_are_averaged_and_a_sick_seed_or_a_nan_counts_against_its_arm(arms):
    arms.submit(rates=(0.1, 0.2, 0.3, 0.4, 0.5), seeds=(0, 1), at=[2], keep=0.4)
    scores = {"0.1": (0.9, 0.0), "0.2": (0.5, 0.5), "0.3": (0.6, "node"), "0.4": (1, "sick"), "0.5": (1, math.nan)}
    scores = {f"{lr} {seed}": score for lr, both in scores.items() for seed, score in enumerate(both)}
    assert arms.then(2, scores) == ["0.2 0", "0.2 1", "0.3 0"]
    assert "stopped as sick" in arms.jobs()["0.4 0"]["reason"]
    arms.site.rollcall("retry")
    assert ("0.3 1" in arms.queued(), arms.states()["0.4 1"]) == (True, "outranked")


def test_arms_that_tie_all_go_on_and_the_lowest_may_be_best(arms):
    arms.submit(best="lowest")
    assert arms.then(2, {"0.1": 0.1, "0.2": 0.5, "0.3": 0.5, "0.4": 0.6}) == ["0.1", "0.2", "0.3"]


@pytest.mark.parametrize(("score", "state"), [(0.25, "pending"), (0.15, "outranked")])
def test_failed_and_cancelled_arms_hold_nobody_up_and_are_ranked_late(arms, site, score, state):
    arms.submit()
    arms.reach(2, {"0.1": "node", "0.2": 0.2, "0.3": 0.3, "0.4": 0.9})
    site.rollcall("cancel", "lr=0.4")
    assert arms.then(2, {}) == ["0.2", "0.3"]
    site.rollcall("retry")
    arms.reach(2, {"0.1": score})
    for row in arms.slurm.rows("feed-"):
        arms.slurm.feed(row)
    assert arms.states() == {"0.1": state, "0.2": "pending", "0.3": "pending", "0.4": "cancelled"}


def test_a_metric_that_nobody_logs_blocks_the_arms_until_it_is_corrected(arms, site):
    arms.submit(metric="reward/mine")
    assert arms.then(2, {"0.1": 0.1, "0.2": 0.2, "0.3": 0.3, "0.4": 0.4}) == []
    assert "Of this one, its reward/mine is not logged" in site.rollcall("status", status=1)
    arms.submit()
    assert sorted(arms.queued()) == ["0.3", "0.4"]


def test_an_edit_ranks_anew_from_the_scores_that_are_there(arms, site):
    arms.submit(at=[2])
    arms.then(2, {"0.1": 0.1, "0.2": 0.2, "0.3": 0.3, "0.4": 0.4})
    arms.then(6, {"0.3": 0.5, "0.4": 0.6})
    arms.submit(at=[2], rates=(0.1, 0.2, 0.3, 0.4, 0.5))
    assert arms.then(2, {"0.5": 0.0}) == ["0.2"], "five arms have three places"
    site.configure(SLURM, scenarios=[{k: v for k, v in race().items() if k != "halving"}], **SCORED)
    site.rollcall("submit")
    assert sorted(arms.queued()) == ["0.1", "0.2"]


@pytest.mark.parametrize("moment", [(Halving, "record"), (executors, "queue_jobs")], ids=lambda each: each[1])
def test_a_feeder_that_is_killed_or_lost_only_delays_the_arms(arms, site, monkeypatch, moment):
    def die(*_):
        raise Killed

    arms.submit()
    arms.reach(2, {"0.1": 0.1, "0.2": 0.2, "0.3": 0.3, "0.4": 0.4})
    with monkeypatch.context() as patch:
        patch.setattr(*moment, die)
        arms.slurm.feed()
    assert arms.then(2, {}) == ["0.3", "0.4"]
    arms.reach(4, {"0.3": 0.9, "0.4": 0.5})
    arms.slurm.change(*arms.slurm.rows("feed-"), "CANCELLED")
    assert "nothing is left running to rank the arms" in site.rollcall("status")
    site.rollcall("submit")
    assert sorted(arms.queued()) == ["0.3"]


def test_more_steps_go_on_from_each_arms_checkpoint_and_queue_only_the_winner(arms, site):
    arms.submit(rates=(0.1, 0.2), at=[2])
    arms.then(2, {"0.1": 0.1, "0.2": 0.2})
    arms.then(6, {"0.2": 0.6})
    for job in arms.jobs().values():
        site.project.write(f"runs/{job['id']}/checkpoints/step-{job['step']:06}/progress.json", {"version": 3})
    arms.submit(rates=(0.1, 0.2), at=[2], steps=9)
    assert [(job["state"], job["step"]) for job in arms.jobs().values()] == [("outranked", 2), ("pending", 6)]


def test_under_a_submit_limit_the_arms_take_turns(arms):
    arms.submit(limit=4, at=[2])
    while queued := arms.queued():
        jobs = arms.jobs()
        for name in queued:
            arms.reach(6 if jobs[name]["step"] else 2, {name: float(name)})
        arms.slurm.feed()
    assert arms.states() == {"0.1": "outranked", "0.2": "outranked", "0.3": "succeeded", "0.4": "succeeded"}


def test_a_cancelled_sweep_leaves_the_queue_and_goes_on_when_submitted_again(arms, site):
    arms.submit()
    arms.reach(2, {"0.1": 0.9, "0.2": 0.2})
    assert "Cancelled 4 jobs" in site.rollcall("cancel")
    assert not arms.slurm.rows("")
    site.rollcall("submit")
    assert arms.then(2, {"0.3": 0.3, "0.4": 0.1}) == ["0.1", "0.3"]
