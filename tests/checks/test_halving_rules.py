"""What `check` refuses of `halving` and of `from: SCENARIO`."""

import json

import pytest
from tests.support.races import HELD_OUT, NEXT_STAGE, race
from tests.support.sweeps import SweepProject

from rollcall.cli.main import main

GATE = {"kind": "kernel", "baseline": {"lr": 0.1}, "candidate": {"lr": 0.2}}
REWARDS = {"search-space": [{"reward": ["math", "exact"], "lr": [0.1, 0.2]}]}
LENGTHS = {"search-space": [{"max-response-len": [8, 16], "lr": [0.1, 0.2]}]}
MIX = {"data": {"mix": [{"path": "data.jsonl"}]}}


@pytest.mark.parametrize(
    ("scenarios", "cause"),
    [
        ([race(), NEXT_STAGE], None),
        ([race() | {"gate": GATE}], "a gate needs all"),
        ([race(rates=[0.1], seeds=[0, 1])], "only one arm to rank"),
        ([race(at=[2, 6])], "a job has only 6 steps"),
        ([race(at=[1, 2, 3])], "only one arm is left to rank at step 3"),
        ([race() | {"eval": {}}], "has no held-out prompts"),
        ([race(metric="eval/reward")], "Did you mean `eval/reward_mean`"),
        ([race(metric="eval/pass_at_8")], "does not log"),
        ([race(metric="train/grad_nrom")], "Did you mean `train/grad_norm`"),
        ([race(metric="train/kl")], None),
        ([race(metric="eval/reward/format")], None),
        ([race(metric="rollout/data/reward_mean") | MIX], None),
        ([race() | REWARDS], "of different rewards"),
        ([race() | REWARDS | {"eval": HELD_OUT | {"reward": "math"}}], None),
        ([race() | LENGTHS], "differ in `eval.max-response-len`"),
        ([race() | LENGTHS | {"eval": HELD_OUT | {"max-response-len": 8}}], None),
        ([race(metric="rollout/reward_mean") | LENGTHS], "differ in `max-response-len`"),
        ([race(), NEXT_STAGE | {"from": "rcae"}], "Did you mean `race`"),
        ([NEXT_STAGE | {"from": "next"}], "makes a cycle"),
        ([{"name": "race", "after": "next"}, NEXT_STAGE], "makes a cycle"),
        ([{"name": "race", "search-space": [{"seed": [0, 1]}]}, NEXT_STAGE], "which has 2 jobs"),
        ([{"name": "race", "steps": 0}, NEXT_STAGE], "trains nothing"),
        ([{"name": "race", "model": "org/other"}, NEXT_STAGE], "trains org/other"),
        ([{"name": "first"}, race(), NEXT_STAGE | {"after": "first"}], "Move `after: first` to `race`"),
        ([{"name": "first"}, race() | {"after": "first"}, NEXT_STAGE | {"after": "first"}], None),
    ],
)
def test_it_is_refused_with_its_cause(tmp_path, capsys, scenarios, cause):
    project = SweepProject(tmp_path / "project").configure(scenarios=scenarios, eval=HELD_OUT, steps=6)
    rules = ["--select", "schema,halving,from-scenario"]
    main(["-C", str(project.root), "check", "--offline", "--format", "json", *rules])
    found = capsys.readouterr().out
    assert cause in found if cause else not json.loads(found), found
    assert main(["-C", str(project.root), "plan"]) == 0
