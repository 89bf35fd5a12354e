"""The kernel gate's fixed samples: they measure both paths truly, notice a wrong kernel, and leave no trace."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.jobs import rl_settings
from tests.support.models import tiny_tokenizer
from tests.support.runs import KERNEL_GATE, TIMINGS, kernel_pair
from tests.support.samples import copied, made_up_samples, reference_logprobs, reference_model
from tests.support.trainers import trainer_for

from rollcall.evidence.gates.judge import judge_gate
from rollcall.spec import RunFolder
from rollcall_kernels import UnsupportedInput, linear_grpo_loss
from rollcall_runner.kernel_check import path_trial
from rollcall_runner.kernel_check.fixed_samples import FixedSamples, try_both_paths
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.training import logprobs

pytestmark = pytest.mark.slow
ERRORS = ("logprob_error_max", "hidden_grad_error", "weight_grad_error")


def trial(trainer):
    return path_trial.PathTrial(trainer).run(lambda share: made_up_samples((3, 5, 40, 200))[: max(1, int(4 * share))])


@pytest.mark.parametrize("changes", [{}, {"temperature": 0.6, "entropy_coef": 0.3, "algorithm": "gspo"}])
def test_in_fp32_both_paths_meet_the_yardstick(model_folder, changes):
    model, temperature = reference_model(model_folder), changes.get("temperature", 1.0)
    record = trial(trainer_for(model_folder, **changes))
    expected = torch.cat([reference_logprobs(model, each, temperature) for each in made_up_samples()]).mean().item()
    for measured in record["paths"].values():
        assert measured["logprob_mean"] == pytest.approx(expected, abs=1e-4)
        assert max(measured[name] for name in ERRORS) < 1e-4
        assert len(measured["seconds"]) == TIMINGS
    assert record["model_gradient"]["norm"] > 0
    assert record["model_gradient"]["fused_to_native"] < 1e-4
    assert (record["fused_fallbacks"], record["share_of_micro_batch"]) == (0, 1)


def test_the_gate_reads_what_the_runner_writes(model_folder, tmp_path):
    prompts, folder = [Prompt(0, [5, 6, 7], Problem("", [], "an answer"))], RunFolder(tmp_path)
    try_both_paths(trainer_for(model_folder), prompts, tiny_tokenizer(), rl_settings(), folder)
    record = json.loads(folder.fixed_samples.read_text())
    assert (record["samples"], record["response_tokens"]) == (8, 64)
    (comparison,) = judge_gate(KERNEL_GATE, kernel_pair(tmp_path, fixed=record)).comparisons
    *others, gain = comparison.conditions  # a model this small gains nothing
    assert {each.verdict for each in others} == {"pass", "note"}
    assert gain.values["seconds"]["native"] > 0


def test_training_goes_on_as_if_there_had_been_no_trial(model_folder):
    tried, plain = trainer_for(model_folder), trainer_for(model_folder)
    trial(tried)
    metrics = [
        {name: value for name, value in each.update(made_up_samples()).items() if "_s" not in name}
        for each in (tried, plain)
    ]
    assert metrics[0] == pytest.approx(metrics[1])
    torch.testing.assert_close(copied(tried.weights()), copied(plain.weights()))


def test_a_kernel_with_a_wrong_backward_pass_shows(model_folder, monkeypatch):
    def too_steep(*arguments, **options):
        loss, logp = linear_grpo_loss(*arguments, **options | {"loss_scale": None})
        return loss * 1.25, logp

    monkeypatch.setattr(logprobs, "linear_grpo_loss", too_steep)
    record = trial(trainer_for(model_folder))
    fused = record["paths"]["fused"]
    found = fused["hidden_grad_error"], fused["weight_grad_error"], record["model_gradient"]["fused_to_native"]
    assert found == pytest.approx([0.25] * 3, abs=1e-3)


def test_a_fallback_is_counted_and_does_not_fail_the_baselines_job(model_folder, monkeypatch):
    def refuse(*_, **__):
        raise UnsupportedInput("not this one.")

    monkeypatch.setattr(logprobs, "linear_grpo_loss", refuse)
    trainer = trainer_for(model_folder, logp="native")
    assert trial(trainer)["fused_fallbacks"] > 0
    assert trainer.counters.totals()["fallback_count"] == 0


def test_the_samples_stop_growing_where_memory_would_run_out(model_folder, monkeypatch):
    answers = iter([True, False])
    monkeypatch.setattr(path_trial, "_has_room_to_double", lambda peak: next(answers))
    assert trial(trainer_for(model_folder))["share_of_micro_batch"] == 1 / 4


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 60), st.integers(1, 400))
def test_the_samples_fit_a_micro_batch_and_all_have_a_gradient(lengths, count, max_response_len, max_tokens):
    prompts = [Prompt(index, [index] * length, Problem("", [], "")) for index, length in enumerate(lengths)]
    for share in (1 / 8, 1):
        samples = FixedSamples(prompts, lambda text: [], count, max_response_len, max_tokens).samples_for(share)
        assert 0 < len(samples) <= count
        assert sum(each.input_length for each in samples) <= max_tokens
        assert all(each.advantage and each.prompt_ids and each.response_ids for each in samples)
        assert max(len(each.response_ids) for each in samples) <= max_response_len
