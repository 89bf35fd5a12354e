"""Each objective against its formula, written out plainly on transformers, over two updates of one rollout."""

import dataclasses

import pytest
import torch
from tests.support.jobs import SCHEMA, rl_settings
from tests.support.models import tiny_model
from tests.support.samples import (
    copied,
    made_up_samples,
    reference_distributions,
    reference_logprobs,
    reference_model,
)
from tests.support.trainers import trainer_for

from rollcall.spec.algorithms import Objective

pytestmark = pytest.mark.slow
LR = 3e-3


def surrogate(ratio, advantage, low=0.2, high=0.28):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def token_mean(per_sequence):
    return torch.cat(per_sequence).mean()


def grpo(samples):
    return [surrogate((new - old).exp(), advantage) for new, old, advantage, _ in samples]


def gspo(samples):
    return sum(surrogate((new - old).mean().exp(), advantage, 0.01, 0.02) for new, old, advantage, _ in samples) / 2


def corrected(samples):
    caps = [(old + 5).exp().clamp(max=0.9) for _, old, _, _ in samples]
    assert torch.cat(caps).max() == pytest.approx(0.9)
    return token_mean([cap * loss for cap, loss in zip(caps, grpo(samples), strict=True)])


def with_kl(samples):
    return token_mean(grpo(samples)) + 0.3 * token_mean(
        [(old - new).exp() - (old - new) - 1 for new, old, *_ in samples]
    )


def with_entropy(samples):
    return token_mean(grpo(samples)) - 0.2 * token_mean([-(every.exp() * every).sum(-1) for *_, every in samples])


def dual_clipped(samples):
    pairs = zip(grpo(samples), samples, strict=True)
    return token_mean([loss.clamp(max=-1.1 * each[2]) if each[2] < 0 else loss for loss, each in pairs])


def cispo(samples):
    return token_mean([-(new - old).exp().clamp(max=1.2).detach() * gain * new for new, old, gain, _ in samples])


def own_loss(logprobs, old_logprobs, advantages, entropy, sequences, *, clip_high, pull):
    lengths = sequences.bincount()[sequences]
    old_logprobs += 1  # on a copy
    return -advantages * logprobs * clip_high + pull * (logprobs - old_logprobs) ** 2 + entropy / lengths


def own_loss_plainly(samples):
    return token_mean(
        [
            -0.28 * advantage * new + 0.1 * (new - old - 1) ** 2 - (every.exp() * every).sum(-1) / len(new)
            for new, old, advantage, every in samples
        ]
    )


OBJECTIVES = {
    "grpo": ({}, lambda samples: token_mean(grpo(samples))),
    "sequence": ({"loss_averaging": "sequence"}, lambda samples: sum(loss.mean() for loss in grpo(samples)) / 2),
    "dr-grpo": ({"algorithm": "dr-grpo", "max_response_len": 40}, lambda samples: torch.cat(grpo(samples)).sum() / 80),
    "gspo": ({"algorithm": "gspo", "clip_low": 0.01, "clip_high": 0.02}, gspo),
    "rloo": ({"algorithm": "rloo", "dual_clip": 1.1}, dual_clipped),
    "cispo": ({"algorithm": "cispo", "clip_low": 1.0, "clip_high": 0.2}, cispo),
    "own": ({"loss": f"{__name__}:own_loss", "loss_args": {"pull": 0.1}}, own_loss_plainly),
    "importance": ({"importance_cap": 0.9}, corrected),
    "kl": ({"kl_coef": 0.3}, with_kl),
    "entropy": ({"entropy_coef": 0.2}, with_entropy),
}


@pytest.mark.parametrize("logp", ["native", "fused"])
@pytest.mark.parametrize("name", sorted({*OBJECTIVES, *SCHEMA["properties"]["algorithm"]["enum"]} - {"distill"}))
def test_objective(model_folder, name, logp):
    settings, formula = OBJECTIVES[name]  # an algorithm without a formula here, or a file of its own, fails
    batch, model = made_up_samples((20, 30, 25, 55), (1.0, 0.0, 0.7, -1.2)), reference_model(model_folder)
    adam = torch.optim.Adam(model.parameters(), lr=LR)
    old = [reference_logprobs(model, each).detach() for each in batch]
    first = torch.cat([reference_distributions(model, each).detach() for each in batch])
    losses = []
    for part in (slice(0, 2), slice(2, 4)):
        samples = [
            (reference_logprobs(model, each), its_old, each.advantage, reference_distributions(model, each))
            for each, its_old in zip(batch[part], old[part], strict=True)
        ]
        losses.append(formula(samples))
        adam.zero_grad()
        losses[-1].backward()
        adam.step()
    ratios = torch.cat([(new - its_old).exp() for new, its_old, *_ in samples])
    assert ratios.min() < 0.8 and ratios.max() > 1.28

    trainer = trainer_for(model_folder, logp=logp, lr=LR, global_batch_size=2, **settings)
    metrics = trainer.update(batch)
    assert metrics["train/updates"] == 2
    assert metrics["train/loss"] == pytest.approx(sum(losses).item() / 2, abs=1e-4)
    assert metrics["train/logprob_mean"] == pytest.approx(float(torch.cat(old).mean()), abs=1e-5)
    assert metrics["train/entropy"] == pytest.approx(float(-(first.exp() * first).sum(-1).mean()), abs=1e-4)
    assert metrics["train/rollout_ratio_max"] == pytest.approx(float((torch.cat(old) + 5).exp().max()), rel=1e-4)
    if name == "grpo":  # of the three samples with an advantage, the first is on-policy
        clipped = (samples[0][0] - old[2]).exp().gt(1.28).sum() + (samples[1][0] - old[3]).exp().lt(0.8).sum()
        assert metrics["train/clipped_share"] == pytest.approx(int(clipped) / sum(len(old[n]) for n in (0, 2, 3)))
        assert metrics["train/ratio_max"] == pytest.approx(ratios.max().item(), rel=1e-2)
    for key, gradient in copied(trainer.gradients()).items():
        expected = model.get_parameter(key).grad
        assert (gradient - expected).norm() <= 5e-3 * expected.norm(), key
    for key, weight in copied(trainer.weights()).items():
        assert (weight - model.get_parameter(key)).abs().mean() < 1e-5, key


def test_weight_decay_spares_norms_and_biases(tmp_path):
    folder, updated = tiny_model(tmp_path, "qwen2"), []
    for decay in (0.0, 0.5):
        trainer = trainer_for(folder, lr=0.01, weight_decay=decay)
        start = copied(trainer.weights())
        trainer.update(made_up_samples())
        updated.append(copied(trainer.weights()))
    for name, weight in start.items():
        shrunk = 0.01 * 0.5 * weight * (weight.dim() > 1)
        torch.testing.assert_close(updated[0][name] - updated[1][name], shrunk, atol=1e-6, rtol=0, msg=name)


@pytest.mark.parametrize(
    ("settings", "is_fused"),
    [
        ({"algorithm": "rloo", "dual_clip": 10.0, "mask_truncated": True}, True),
        ({"algorithm": "cispo"}, False),
        ({"loss": "mine:loss"}, False),
        ({"importance_cap": 2.0, "importance_correction": "masked"}, False),
    ],
)
def test_the_fused_loss_is_taken_where_it_is_the_objective(settings, is_fused):
    assert Objective.of(rl_settings(**settings)).has_fused_loss == is_fused


def test_a_term_that_the_fused_loss_does_not_know_turns_it_off():
    plain = Objective.of(rl_settings())
    extended = dataclasses.make_dataclass("Extended", [("new_coef", float)], bases=(Objective,), frozen=True)
    assert [extended(**vars(plain), new_coef=coef).has_fused_loss for coef in (0.0, 0.1)] == [True, False]
