"""Learning rates and Adam's betas, against transformers' schedules and PyTorch's optimizer."""

import pytest
import torch
from tests.support.jobs import rl_settings, small_job
from tests.support.samples import copied, made_up_samples, reference_model, reference_pass
from tests.support.trainers import trainer_for
from transformers import optimization

from rollcall.spec.rates import learning_rate
from rollcall_runner.preflight import problems

LR = 3e-3
SCHEDULES = {
    "none": ({}, lambda adam: optimization.get_constant_schedule_with_warmup(adam, 4)),
    "linear": (
        {"decay": "linear", "steps": 11, "min-lr": 1e-4},
        lambda adam: optimization.get_polynomial_decay_schedule_with_warmup(adam, 4, 11, lr_end=1e-4),
    ),
    "cosine": (
        {"decay": "cosine", "steps": 11, "min-lr": 1e-4},
        lambda adam: optimization.get_cosine_with_min_lr_schedule_with_warmup(adam, 4, 11, min_lr=1e-4),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_are_those_of_transformers_whatever_the_jobs_length(name):
    schedule, reference = SCHEDULES[name]
    adam = torch.optim.SGD([torch.zeros(1)], lr=LR)
    scheduler, expected = reference(adam), []
    for _ in range(12):
        expected += scheduler.get_last_lr()
        adam.step()
        scheduler.step()
    for steps in (5, 500):
        settings = rl_settings(lr=LR, steps=steps, lr_schedule={"warm-up": 4} | schedule)
        assert [learning_rate(settings, done) for done in range(12)] == pytest.approx(expected, rel=1e-12)
        assert learning_rate(settings, 400) == pytest.approx(expected[-1])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "cpu-adam"])
def test_updates_take_the_steps_rate_and_the_betas(model_folder, optimizer):
    model, samples = reference_model(model_folder), made_up_samples((20, 30, 25, 15))
    adam = torch.optim.Adam(model.parameters(), lr=LR, betas=(0.5, 0.6))
    scheduler = optimization.get_constant_schedule_with_warmup(adam, 2)
    changes = {"lr_schedule": {"warm-up": 2}, "adam_betas": {"first": 0.5, "second": 0.6}, "optimizer": optimizer}
    trainer = trainer_for(model_folder, lr=LR, **changes)
    for done, batch in enumerate((samples[:2], samples[2:], samples[1:3])):
        assert trainer.update(batch, steps_done=done)["train/lr"] == scheduler.get_last_lr()[0]
        adam.zero_grad()
        reference_pass(model, batch)
        adam.step()
        scheduler.step()
    for key, weight in copied(trainer.weights()).items():
        assert (weight - model.get_parameter(key)).abs().mean() < 1e-6, key


@pytest.mark.slow
def test_epochs_that_outlast_the_schedule_are_refused_before_the_queue(tmp_path, model_folder):
    def refusals(steps):
        spec = small_job(tmp_path, model_folder, epochs=2, steps=99, lr_schedule={"decay": "linear", "steps": steps})
        return list(problems(spec))

    assert "Raise `lr-schedule.steps` to 8," in refusals(7)[0]
    assert refusals(8) == []
