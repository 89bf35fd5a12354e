"""The pass that compiles the trainer's kernels leaves no trace in the job."""

import functools
import random
import sys

import pytest
import torch
from tests.runner.test_stream import prompts
from tests.support.families import example_model
from tests.support.samples import copied, made_up_samples
from tests.support.trainers import trainer_for

from rollcall_runner.kernel_check.warm_up import warm_up
from rollcall_runner.training import logprobs, loss

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("qwen3_moe", {"kl_coef": 0.1, "entropy_coef": 0.1, "importance_cap": 2, "recompute": True}),
        pytest.param("qwen3_5", {"optimizer": "cpu-adam", "logp": "native"}, marks=pytest.mark.long),
        pytest.param("glm4_moe", {"algorithm": "gspo", "max_response_len": 1}, marks=pytest.mark.long),
    ],
)
def test_the_first_step_is_the_same_with_it(tmp_path, family, changes):
    folder = example_model(tmp_path, family)
    plain, warm = (trainer_for(folder, torch.bfloat16, **changes) for _ in range(2))
    states = random.getstate(), torch.get_rng_state().tolist()
    warm_up(warm, prompts(3))
    assert states == (random.getstate(), torch.get_rng_state().tolist())
    assert warm.counters.totals() == plain.counters.totals() and not warm.updates_begun
    metrics = [each.update(made_up_samples((9, 30, 4), (1.0, -0.5, 0))) for each in (plain, warm)]
    ours, theirs = ({name: value for name, value in each.items() if "_s" not in name[-8:]} for each in metrics)
    assert ours == theirs
    torch.testing.assert_close(copied(warm.weights()), copied(plain.weights()), atol=0, rtol=0)


def test_it_calls_the_kernels_that_a_step_calls_and_never_the_users_loss(model_folder, monkeypatch):
    calls = set()

    def noted(kernel, hidden, *arguments, **options):
        calls.add((kernel.__name__, hidden.requires_grad, options.get("return_entropy"), "old_logp" in options))
        return kernel(hidden, *arguments, **options)

    for name in ("linear_logp", "linear_grpo_loss"):
        monkeypatch.setattr(logprobs, name, functools.partial(noted, getattr(logprobs, name)))
    warm_up(trainer := trainer_for(model_folder), prompts(3))
    of_warm_up = calls.copy()
    calls.clear()
    trainer.update(made_up_samples((9, 30, 4), (1.0, -0.5, 0)))
    assert calls == of_warm_up and len(calls) == 3

    monkeypatch.setattr(loss, "own_losses", lambda *_: sys.exit("it was called"))
    calls.clear()
    warm_up(trainer_for(model_folder, loss="mine:own"), prompts(3))
    assert ("linear_logp", True, False, False) in calls
