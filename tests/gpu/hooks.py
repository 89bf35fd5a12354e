"""What a case does inside each rank of its job. Each takes the folder for its findings, and the job's spec."""

import collections
import dataclasses
import os
import signal

import torch
from tests.gpu.cases import EXPERTS, TOP_K
from tests.support.samples import copied, made_up_samples

from rollcall.spec.settings import RlSettings
from rollcall_runner.rl import job
from rollcall_runner.rollout.vllm.engine import VllmEngine
from rollcall_runner.training.trainer import Trainer


def gradients_of(team, model, dtype, settings):
    """The gradients of made-up samples. Their routes are given, since in bf16 a router's close calls go either way."""
    samples = made_up_samples((30, 50, 40, 200, 90, 120), (1.0, -0.5, 0.7, -1.2, 0.9, 0.3))
    if "num_experts" in (model / "config.json").read_text():
        generator = torch.Generator().manual_seed(0)
        draws = [torch.rand(each.input_length, 2, EXPERTS, generator=generator) for each in samples]
        routes = [each.topk(TOP_K).indices.to(torch.uint8) for each in draws]
        samples = [dataclasses.replace(each, routes=its) for each, its in zip(samples, routes, strict=True)]
    trainer = Trainer(team, model, dtype, RlSettings({**settings.mapping, "max-grad-norm": 1e9}))
    trainer.update(samples)
    return copied(trainer.gradients())


def gradients(out, spec):
    """Before the job builds its trainer, another with the same ranks and settings saves its gradients."""

    def after_a_trial(team, *arguments, **options):
        found = gradients_of(team, *arguments[:3])
        if team.is_first:
            torch.save(found, out / "gradients.pt")
        return Trainer(team, *arguments, **options)

    job.Trainer = after_a_trial


def withheld_sync(out, spec):
    """Only the first sync reaches the engine."""
    load = VllmEngine.load_weights

    def once(engine, weights):
        VllmEngine.load_weights = lambda _, later: collections.deque(later, maxlen=0)
        load(engine, weights)

    VllmEngine.load_weights = once


def killed_after_the_third_update(out, spec):
    """Saves each rank's state around the update that follows the checkpoint. The first attempt then dies."""
    attempt = "resumed" if (out / "killed").exists() else "first"
    update, updates = Trainer.update, iter(range(1 if attempt == "first" else 3, spec.rl.steps + 1))

    def watched(trainer, *arguments):
        if next(updates) != 3:
            return update(trainer, *arguments)
        before = _state(trainer)
        metrics = update(trainer, *arguments)
        states = {"before": before, "after": _state(trainer)}
        torch.save(states, out / f"{attempt}-{trainer.team.rank}.pt")
        trainer.team.barrier()
        if attempt == "first":
            (out / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return metrics

    Trainer.update = watched


def _state(trainer):
    """Copies the weights and Adam's state from PyTorch's own objects, so that what a checkpoint forgets would show."""
    found = {f"/model/{name}": each for name, each in trainer.policy.module.named_parameters()}
    for part, adam in enumerate(trainer.optimizer._adam.chained_optimizers):
        parameters = [each for group in adam.optimizer.param_groups for each in group["params"]]
        for number, parameter in enumerate(parameters):
            found |= {
                f"/optimizer/{part}/{number}/{key}": each for key, each in adam.optimizer.state[parameter].items()
            }
    return {path: each.detach().to("cpu", copy=True) for path, each in found.items()}
