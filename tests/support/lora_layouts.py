"""`python -m tests.support.lora_layouts FOLDER`: as `tests.support.layouts`, for adapters.

Each layout goes on from its single process's first update, since A has no gradient while B is zero.
"""

import functools
import sys
from pathlib import Path

import torch
from tests.support import layouts
from tests.support.adapters import LORA
from tests.support.jobs import rl_settings, small_job
from tests.support.samples import copied, made_up_samples

from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.kernel_check.path_trial import PathTrial
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.export import export_trained
from rollcall_runner.training.trainer import Trainer


def train(team, case, folder):
    common = {"lr": 1e-2, "max_grad_norm": 1e9, "global_batch_size": 10, "lora": LORA}
    settings = rl_settings(max_tokens_per_gpu=200 // case["settings"].get("cp", 1), **common | case["settings"])
    make = functools.partial(Trainer, team, Path(case["model"]), settings=settings)
    trainer, batch = make(torch.float32), layouts.batch_for(case) if team.is_first else []
    outcome = {"start": copied(trainer.adapters())}
    first = Checkpoints(folder.with_name(case.get("single", folder.name)) / "first", 1, "fp32")
    if "single" in case:
        first.restore(trainer)
        outcome["trial"] = PathTrial(trainer).run(lambda share: made_up_samples((9, 12), (1.0, -0.5)))
    else:
        trainer.update(batch)
        first.save(trainer, 1)
    outcome["merged"] = copied(trainer.weights())
    outcome |= {"metrics": trainer.update(batch), "gradients": copied(trainer.gradients())}

    if "single" in case:
        run, resumed = RunFolder(folder), make(torch.float32)
        (checkpoints := Checkpoints(run.checkpoints, 1, "fp32")).save(trainer, 2)
        spec = team.on_first(lambda: vars(small_job(folder, case["model"])))
        export_trained(trainer, Path(case["model"]), JobSpec(**spec), run)
        checkpoints.restore(resumed)
        for name, each in (("next", trainer), ("resumed", resumed)):
            each.update(batch)
            outcome[name] = copied(each.adapters())

    in_bf16 = make(torch.bfloat16)
    for name, parameter in in_bf16.policy.module.named_parameters():
        if name.endswith("lora_B"):
            parameter.data.fill_(2**-12)
    return outcome | {"merged in bf16": copied(in_bf16.weights())}


if __name__ == "__main__":
    layouts.run_cases(Path(sys.argv[1]), train)
