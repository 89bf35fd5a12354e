"""Other users are kept off a node only where nothing else closes a job's listener."""

import json

import pytest
from tests.support.sweeps import SLURM

SHARED = SLURM | {"private-network": False}
ROUTED = {"name": "routed", "gpus": 2, "rollout": {"router": "cache_aware"}}


def exclusive_options(site):
    scripts = [site.script(number + 1) for number in range(len(site.calls("sbatch")))]
    return [[line for line in script.splitlines() if "--exclusive" in line] for script in scripts]


@pytest.mark.parametrize(
    ("runner", "options"),
    [
        (SLURM, [[]]),
        (SHARED, [[], ["#SBATCH --exclusive=user"]]),
        (SHARED | {"sbatch": {"exclusive": True}}, [["#SBATCH --exclusive"]]),
        (SHARED | {"sbatch": {"exclusive": False}}, [[]]),
    ],
)
def test_only_a_job_with_an_open_listener_asks_for_it_and_plan_says_so(site, runner, options):
    site.configure(runner, scenarios=[{"name": "plain", "gpus": 2}, ROUTED])
    is_asked = len(options) == 2
    assert ["exclusive" in job for job in json.loads(site.rollcall("plan", "--json"))] == [False, is_asked]
    assert ("the router and its engines listen on loopback" in site.rollcall("plan")) == is_asked
    site.rollcall("submit")
    assert exclusive_options(site) == options


def test_a_retry_of_the_releases_routed_job_asks_for_it(site):
    site.configure(SLURM, scenarios=[ROUTED])
    site.rollcall("submit")
    record = next(site.project.runs.glob(".state/batches/*/batch.json"))
    batch = json.loads(record.read_text())
    known = batch["specs"][0]["provenance"]
    del known["identity"], known["contents"], batch["runner"]["private_network"]
    record.write_text(json.dumps(batch))
    site.end(1, "NODE_FAIL")
    site.rollcall("retry")
    assert exclusive_options(site) == [[], ["#SBATCH --exclusive=user"]]


@pytest.mark.slow
def test_the_runner_is_told_that_the_network_is_shared(site):
    site.configure(SHARED)
    site.rollcall("submit")
    assert site.start_task(1).wait(100) == 0
    assert site.project.starts()[0]["environment"]["ROLLCALL_SHARED_NETWORK"] == "1"
