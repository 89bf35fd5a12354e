"""`python -m tests.support.layouts FOLDER`: trains each case of FOLDER/cases.json over gloo, and saves what came of it.

It is a process of its own since ranks are forked, which is safe only before torch has computed anything.
"""

import functools
import json
import sys
import traceback
from pathlib import Path

import torch
from tests.support.jobs import rl_settings
from tests.support.samples import copied, made_up_samples, siblings, with_routes

from rollcall.spec import JobResult
from rollcall_runner.kernel_check import path_trial
from rollcall_runner.runtime.ranks import run_ranks
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.gpu.adam import FusedAdam
from rollcall_runner.training.trainer import Trainer


def batch_for(case):
    """One sample has no advantage, which leaves a second replica only a filler for that pass."""
    batch = made_up_samples((3, 5, 40, 150, 30, 12), (1.0, -0.5, 0.7, -1.2, 0.0, 0.3)) + siblings(replies=(1, 4, 6, 9))
    return with_routes(batch) if case["settings"].get("routing_replay") else batch


def train(team, case, folder):
    common = {"lr": 1e-3, "max_grad_norm": 1e9, "global_batch_size": 10}
    settings = rl_settings(max_tokens_per_gpu=200 // case["settings"].get("cp", 1), **common | case["settings"])
    make = functools.partial(Trainer, team, Path(case["model"]), torch.float32, settings)
    trainer, on_first = make(), batch_for(case) if team.is_first else []
    trial = (
        path_trial.PathTrial(trainer).run(lambda share: made_up_samples((9, 30), (1.0, -0.5)))
        if team.size > 1
        else None
    )
    logprobs = trainer.logprobs(batch_for(case)[:1] + batch_for(case)[-2:])
    outcome = {"metrics": trainer.update(on_first), "trial": trial}
    outcome["fused norm"] = FusedAdam(trainer.optimizer._adam).norm()
    outcome["gradients"] = copied(trainer.gradients())
    outcome["logprobs"] = logprobs
    checkpoints = Checkpoints(folder / "checkpoints", 1, "fp32")
    checkpoints.save(trainer, 1)
    outcome["saved"] = copied(trainer.weights())
    resumed = make()
    checkpoints.restore(resumed)
    for name, each in (("weights", trainer), ("resumed", resumed)):
        outcome["next metrics"] = each.update(on_first)
        outcome[name] = copied(each.weights())
    if single := case.get("single"):
        Checkpoints(folder.with_name(single) / "checkpoints", 1, "fp32").restore(resumed)
        Checkpoints(folder / "moved", 1, "fp32").save(resumed, 1)
    return outcome


def run_rank(train, case, folder, rank):
    try:
        team = Team(torch.device("cpu"), rank, case["ranks"], folder)
        outcome = train(team, case, folder)
        team.on_first(lambda: torch.save(outcome, folder / "outcome.pt"))
    except Exception:
        return JobResult("failed", traceback.format_exc())
    return JobResult("succeeded")


def run_cases(root, train):
    path_trial.REPEATS = 1  # no test reads the timings
    for name, case in json.loads((root / "cases.json").read_text()).items():
        (root / name).mkdir()
        result = run_ranks(case["ranks"], functools.partial(run_rank, train, case, root / name), warned=lambda: False)
        result.write(root / name / "result.json")


if __name__ == "__main__":
    run_cases(Path(sys.argv[1]), train)
