"""Each token's loss and gradient against the published formula, worked out by hand in plain Python."""

import dataclasses
import itertools
import math

import pytest
import torch
from tests.support.jobs import rl_settings

from rollcall.spec import UserError
from rollcall.spec.algorithms import Objective
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.loss import kl_estimate, policy_loss, with_loss_weights
from rollcall_runner.training.own_loss import try_own_loss
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.shares import deal
from rollcall_runner.training.update_metrics import ENTROPY_TOKENS, Tally, entropy_rows, tallied_metrics

CPU = torch.device("cpu")
OLD = -3.0
# Each token's advantage, its probability over the old one, and the old one over the engine's.
TOKENS = list(itertools.product((1.5, -0.5), (0.05, 0.9, 1.1, 2.0, 12.0), (0.1, 0.8, 1.5, 7.0)))


def ppo(advantage, ratio, dual=math.inf):
    """Returns the loss and its derivative by the log-prob."""
    low, high = (0, 1.28) if advantage > 0 else (0.8, dual)
    return -advantage * min(max(ratio, low), high), -advantage * ratio * (low < ratio < high)


def cispo(advantage, ratio):
    return -advantage * min(ratio, 1.2) * (OLD + math.log(ratio)), -advantage * min(ratio, 1.2)


FORMULAS = {
    "dual clip": ({"dual_clip": 10.0}, lambda a, r: ppo(a, r, dual=10), lambda w: 1),
    "cispo": ({"algorithm": "cispo", "clip_low": 1.0, "clip_high": 0.2}, cispo, lambda w: 1),
    "truncated": ({"importance_cap": 2.0}, ppo, lambda w: min(w, 2)),
    "masked": ({"importance_cap": 2.0, "importance_correction": "masked"}, ppo, lambda w: w * (w <= 2)),
    "masked on both sides": (
        {"importance_cap": 5.0, "importance_correction": "masked", "importance_floor": 0.5},
        ppo,
        lambda w: w * (0.5 <= w <= 5),
    ),
}


def one_token_each(tokens):
    samples = [Sample.of_reply([1], [2], [OLD - math.log(gap)], advantage) for advantage, _, gap in tokens]
    batch = MicroBatch.of([dataclasses.replace(each, loss_weight=1.0) for each in samples], CPU)
    batch.old_logprobs = torch.full((len(tokens),), OLD)
    return batch, torch.tensor([OLD + math.log(ratio) for _, ratio, _ in tokens], requires_grad=True)


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_and_metrics(name):
    settings, formula, weight = FORMULAS[name]
    objective, (batch, logprobs) = Objective.of(rl_settings(**settings)), one_token_each(TOKENS)
    loss = policy_loss(objective, logprobs, None, batch)
    loss.backward()
    assert loss.item() == pytest.approx(sum(formula(a, r)[0] * weight(w) for a, r, w in TOKENS), rel=1e-5)
    assert logprobs.grad.tolist() == pytest.approx([formula(a, r)[1] * weight(w) for a, r, w in TOKENS], rel=1e-5)

    tally = Tally(objective)
    tally.add_old(batch, batch.old_logprobs)
    tally.add_update(batch, logprobs.detach(), batch.old_logprobs)
    clipped = sum(formula(a, r)[1] != -a * r for a, r, _ in TOKENS) / len(TOKENS)
    expected = {"train/clipped_share": clipped, "train/ratio_max": 12, "train/rollout_ratio_max": 7}
    if objective.correction:
        expected["train/rollout_capped_share"] = sum(weight(w) != w for *_, w in TOKENS) / len(TOKENS)
    assert tallied_metrics([{}, tally.take()]) == pytest.approx(expected, rel=1e-5)


def test_a_ratio_too_large_for_fp32_is_clipped_like_any_other():
    batch, logprobs = one_token_each([(1.0, 1e60, 1), (-1.0, 1e60, 1), (0.0, 1e60, 1)])
    loss = policy_loss(Objective.of(rl_settings(dual_clip=3.0)), logprobs, None, batch)
    loss.backward()
    assert (loss.item(), logprobs.grad.tolist()) == (pytest.approx(3 - 1.28), [0, 0, 0])


def test_the_kl_estimate_is_k3_and_far_out_finite_with_a_pull():
    gaps = [-500.0, -2.0, 0.0, 0.5, 9.0, 50.0, 500.0]
    logprobs = torch.tensor([-gap for gap in gaps], requires_grad=True)
    estimate = kl_estimate(logprobs, torch.zeros(len(gaps)))
    estimate.sum().backward()
    assert estimate[:5].tolist() == pytest.approx([math.exp(gap) - gap - 1 for gap in gaps[:5]], rel=1e-5)
    assert logprobs.grad.tolist() == pytest.approx([1 - math.exp(min(gap, 10)) for gap in gaps], rel=1e-5)
    assert estimate[4] < estimate[5] < estimate[6] < 1e8


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1 / 8, 0, 1 / 8]),
        ({"loss_averaging": "sequence"}, [1 / 6, 0, 1 / 18]),
        ({"algorithm": "dr-grpo", "max_response_len": 10}, [1 / 30, 0, 1 / 30]),
    ],
)
def test_a_cut_sample_is_masked(settings, weights):
    samples = [Sample.of_reply([1], [2] * length, [], 1.0) for length in (2, 10, 6)]
    samples[1].truncated = True
    masking = rl_settings(mask_truncated=True, kl_coef=0.1, **settings)
    assert [each.loss_weight for each in with_loss_weights(Objective.of(masking), samples)] == weights
    assert with_loss_weights(Objective.of(rl_settings(**settings)), samples)[1].loss_weight > 0
    (share,) = deal(samples[1:2], masking, 1)
    assert share.updates == [] and len(share.forward_only) == 1


def test_the_entropy_is_measured_on_spread_tokens_and_weighted_by_all():
    small, large = (MicroBatch.of([Sample.of_reply([1], [2] * n, [], 1.0)], CPU) for n in (5, 10 * ENTROPY_TOKENS))
    assert entropy_rows(small).tolist() == [0, 1, 2, 3, 4]
    assert entropy_rows(large).tolist() == list(range(5, 10 * ENTROPY_TOKENS, 10))
    tally = Tally(Objective.of(rl_settings()))
    tally.add_entropy(small, torch.full((5,), 100.0))
    tally.add_entropy(large, torch.ones(ENTROPY_TOKENS))
    assert tallied_metrics([tally.take()])["train/entropy"] == pytest.approx((500 + 2560) / 2565)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return logprobs.mean()", r"py:1: .* returned a tensor of shape \[\] for 7 tokens"),
        ("return logprobs.tolist()", "returned a list for 7 tokens"),
        ("return logprobs.detach()", "has no gradient"),
        ("return logprobs[9]", "py:2: the loss .* raised IndexError"),
    ],
)
def test_a_users_loss_that_cannot_work_is_refused_before_any_model_loads(tmp_path, monkeypatch, body, message):
    module = tmp_path.name
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{module}.py").write_text(f"def mine(logprobs):\n    {body}\n")
    with pytest.raises(UserError, match=message):
        try_own_loss(Objective.of(rl_settings(loss=f"{module}:mine")), CPU)
