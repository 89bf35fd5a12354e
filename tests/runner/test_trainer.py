"""The Megatron trainer against transformers and the plain formulas."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file, save_file
from tests.support.models import tiny_model
from tests.support.samples import (
    MOE,
    copied,
    made_up_samples,
    reference_logprobs,
    reference_model,
    reference_pass,
    siblings,
)
from tests.support.trainers import export_model, trainer_for
from transformers import AutoTokenizer

from rollcall.spec import UserError
from rollcall_kernels import UnsupportedInput
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.training import logprobs as logprobs_module
from rollcall_runner.training.checkpoints import Checkpoints

pytestmark = pytest.mark.slow
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 1024}
FAMILIES = {
    "llama-tied": ("llama", {}),
    "llama3-rope": ("llama", {"tie_word_embeddings": False, "rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2", {"vocab_size": 1001}),
    "qwen3": ("qwen3", {}),
    "qwen3-yarn": ("qwen3", {"tie_word_embeddings": False, "rope_parameters": YARN_ROPE}),
    "moe": ("qwen3_moe", MOE),
    "moe-unnormalised": ("qwen3_moe", MOE | {"norm_topk_prob": False}),
}


@pytest.mark.parametrize("logp", ["native", "fused"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_match_transformers(tmp_path, family, logp):
    model_type, changes = FAMILIES[family]
    folder = tiny_model(tmp_path, model_type, **changes)
    batch = made_up_samples(advantages=(1.0, 0.0, 0.7, -1.2)) + siblings()
    logprobs, gradients = reference_pass(reference_model(folder), batch, temperature=0.6)
    trainer = trainer_for(folder, logp=logp, temperature=0.6)

    torch.testing.assert_close(trainer.logprobs(batch), logprobs, atol=2e-5, rtol=1e-5)
    metrics = trainer.update(batch)
    torch.testing.assert_close(copied(trainer.gradients()), gradients, atol=2e-6, rtol=1e-4)
    assert metrics["train/logprob_mean"] == pytest.approx(float(logprobs.mean()), abs=1e-5)
    assert metrics["train/rollout_logprob_abs_diff"] == pytest.approx(float((logprobs + 5).abs().mean()), abs=1e-5)
    assert metrics["train/rl_kernel_fallback_count"] == 0
    assert metrics["perf/logprob_s"] > 0


@pytest.mark.parametrize("grad_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("logp", ["native", "fused"])
@pytest.mark.parametrize("family", ["llama-tied", "qwen3", "qwen3-yarn"])
def test_bf16_gradients_are_near_fp32s(tmp_path, family, logp, grad_dtype):
    model_type, changes = FAMILIES[family]
    folder, batch = tiny_model(tmp_path, model_type, **changes), made_up_samples()
    _, gradients = reference_pass(reference_model(folder), batch)
    trainer = trainer_for(folder, torch.bfloat16, logp=logp, grad_dtype=grad_dtype, max_tokens_per_gpu=200)
    trainer.update(batch)
    for name, ours in copied(trainer.gradients()).items():
        assert (ours - gradients[name]).norm() < 0.06 * gradients[name].norm(), name


def test_gradients_do_not_depend_on_how_the_batch_is_cut(model_folder):
    results = [trainer_for(model_folder, max_tokens_per_gpu=most).update(made_up_samples()) for most in (256, 200, 3)]
    assert [result["train/rl_kernel_linear_logp_call_count_delta"] for result in results] == [1, 2, 4]
    for key in ("train/loss", "train/grad_norm"):
        assert [result[key] for result in results] == pytest.approx([results[0][key]] * 3, rel=1e-5)


def test_recompute_changes_no_gradient(tmp_path):
    folder = tiny_model(tmp_path, "qwen3_moe", **MOE)
    trainers = [trainer_for(folder, recompute=recompute) for recompute in (False, True)]
    for trainer in trainers:
        trainer.update(made_up_samples())
    torch.testing.assert_close(*(copied(trainer.gradients()) for trainer in trainers))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
def test_replayed_routes_are_followed(tmp_path, dtype, tolerance):
    """Each block sends every token to two experts of its own, which leaves the other six without any."""
    folder, pairs = tiny_model(tmp_path, "qwen3_moe", **MOE), torch.tensor([[1, 6], [3, 4]])
    batch = [dataclasses.replace(each, routes=pairs.expand(each.input_length, 2, 2)) for each in made_up_samples()]
    model = reference_model(folder)
    for layer, pair in zip(model.model.layers, pairs, strict=True):
        layer.mlp.gate.register_forward_hook(
            lambda gate, inputs, output, pair=pair: (
                output[0],
                (inputs[0] @ gate.weight.T)[:, pair].softmax(-1),
                pair.expand(len(inputs[0]), 2),
            )
        )
    _, gradients = reference_pass(model, batch)
    trainer = trainer_for(folder, dtype, recompute=True)
    trainer.update(batch)
    for name, ours in copied(trainer.gradients()).items():
        assert (ours - gradients[name]).norm() <= tolerance * gradients[name].norm(), name


@pytest.mark.parametrize("grad_dtype", ["fp32", "bf16"])
def test_adam_on_the_host_takes_the_same_steps(model_folder, grad_dtype, monkeypatch):
    monkeypatch.setattr("rollcall_runner.training.host_adam.HOST_ADAM_CHUNK", 1024)
    trainers = [
        trainer_for(model_folder, torch.bfloat16, optimizer=name, grad_dtype=grad_dtype, weight_decay=0.1)
        for name in ("adam", "cpu-adam")
    ]
    start = copied(trainers[0].weights())
    for trainer in trainers * 2:
        trainer.update(made_up_samples())
    plain, hosted = (copied(trainer.weights()) for trainer in trainers)
    for name, weight in hosted.items():
        allowed = 0.1 * (plain[name] - start[name]).float().norm() if weight.is_cuda else 0
        assert (weight - plain[name]).float().norm() <= allowed and not weight.equal(start[name]), name


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adam", "cpu-adam"])
def test_offloading_frees_the_card_and_changes_nothing(tmp_path, optimizer):
    folder, batch = tiny_model(tmp_path, vocab_size=32768), made_up_samples((9, 12), (1.0, -1.0))
    resident, offloaded = (trainer_for(folder, torch.bfloat16, optimizer=optimizer) for _ in range(2))
    for _ in range(3):
        for trainer in (resident, offloaded):
            trainer.update(batch)
        before = torch.cuda.memory_allocated()
        offloaded.offload_all_but_weights()
        torch.testing.assert_close(copied(offloaded.weights()), copied(resident.weights()), atol=0, rtol=0)
        offloaded.offload_weights()
        assert before - torch.cuda.memory_allocated() > 32768 * 64 * (18 if optimizer == "adam" else 6)
        offloaded.reload()


def test_a_step_of_tied_groups_leaves_the_weights(model_folder):
    trainer = trainer_for(model_folder)
    trainer.update(made_up_samples())
    before = copied(trainer.weights())
    metrics = trainer.update(made_up_samples(advantages=[0.0] * 4))
    assert (metrics["train/grad_norm"], metrics["train/updates"]) == (0, 0)
    torch.testing.assert_close(copied(trainer.weights()), before, atol=0, rtol=0)


def test_a_non_finite_gradient_never_reaches_the_weights(model_folder):
    trainer = trainer_for(model_folder)
    before = copied(trainer.weights())
    trainer.policy.module.decoder.final_norm.weight.register_hook(lambda gradient: gradient * float("nan"))
    with pytest.raises(JobError, match="not finite"):
        trainer.update(made_up_samples())
    torch.testing.assert_close(copied(trainer.weights()), before, atol=0, rtol=0)


def test_counters_give_totals_and_deltas(model_folder):
    trainer = trainer_for(model_folder, max_tokens_per_gpu=200)
    trainer.update(made_up_samples())
    metrics = trainer.update(made_up_samples((9, 12), (1.0, -1.0)))
    prefix = "train/rl_kernel_linear_logp_"
    counters = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
    assert 0 < counters.pop("dispatch_elapsed_s_delta") < counters.pop("dispatch_elapsed_s_total")
    assert counters == {
        "call_count_total": 3,
        "call_count_delta": 1,
        "token_count_total": 167 + 14,
        "token_count_delta": 14,
        "tokens_per_call_total": 181 / 3,
        "tokens_per_call_delta": 14,
    }


@pytest.fixture
def refusing_kernel(monkeypatch):
    def refuse(*_, **__):
        raise UnsupportedInput("no back end takes it.")

    monkeypatch.setattr(logprobs_module, "linear_grpo_loss", refuse)


def test_an_unsupported_case_falls_back_and_is_counted(model_folder, refusing_kernel):
    metrics = trainer_for(model_folder, logp_strict=False).update(made_up_samples())
    native = trainer_for(model_folder, logp="native").update(made_up_samples())
    assert metrics["train/rl_kernel_fallback_count"] == 1
    assert metrics["train/rl_kernel_linear_logp_call_count_total"] == 0
    assert metrics["train/grad_norm"] == pytest.approx(native["train/grad_norm"], rel=1e-5)


def test_strict_mode_fails_instead(model_folder, refusing_kernel):
    with pytest.raises(JobError, match=r"no back end takes it.*logp-strict: false"):
        trainer_for(model_folder).update(made_up_samples())


@pytest.mark.parametrize("optimizer", ["adam", "cpu-adam"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_restored_trainer_goes_on_bit_for_bit(model_folder, tmp_path, dtype, optimizer):
    batch, checkpoints = made_up_samples((9, 12), (1.0, -1.0)), Checkpoints(tmp_path, interval=1, precision="fp32")
    unbroken = trainer_for(model_folder, dtype, optimizer=optimizer)
    for done in (1, 2, 3):
        unbroken.update(batch)
        checkpoints.save(unbroken, done)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000002", "step-000003"]

    resumed = trainer_for(model_folder, dtype, optimizer=optimizer)
    assert checkpoints.restore(resumed) == 3
    calls = [trainer.update(batch)["train/rl_kernel_linear_logp_call_count_total"] for trainer in (unbroken, resumed)]
    assert calls == [4, 4]
    torch.testing.assert_close(dict(resumed.weights()), dict(unbroken.weights()), atol=0, rtol=0)


def test_a_failed_save_leaves_the_last_checkpoint(model_folder, tmp_path, monkeypatch):
    trainer, checkpoints = trainer_for(model_folder), Checkpoints(tmp_path, interval=1, precision="fp32")
    checkpoints.save(trainer, 1)  # before any update, when Adam has no state yet

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("rollcall_runner.training.checkpoints.write_json", full_disk)
    with pytest.raises(OSError, match="No space"):
        checkpoints.save(trainer, 2)
    resumed = trainer_for(model_folder)
    assert checkpoints.restore(resumed) == 1
    for each in (trainer, resumed):
        each.update(made_up_samples((9, 12), (1.0, -1.0)))
    torch.testing.assert_close(dict(resumed.weights()), dict(trainer.weights()), atol=0, rtol=0)


@pytest.mark.parametrize("shard_size", [10**9, 10**5])
def test_transformers_loads_the_export(tmp_path, shard_size):
    folder = tiny_model(tmp_path / "model", "qwen3_moe", **MOE)
    trainer = trainer_for(folder)
    trainer.update(made_up_samples())
    export_model(trainer.team, trainer.weights(), folder, tmp_path / "hf", shard_size)

    batch = made_up_samples()[2:3]
    ours = trainer.logprobs(batch)
    torch.testing.assert_close(reference_logprobs(reference_model(tmp_path / "hf"), batch[0]), ours)
    torch.testing.assert_close(trainer_for(tmp_path / "hf").logprobs(batch), ours)
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template
    assert (len(list((tmp_path / "hf").glob("*.safetensors"))) > 1) == (shard_size == 10**5)


def rewritten(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_tied_model_may_store_a_spare_head(tmp_path):
    folder = rewritten(tiny_model(tmp_path), lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"] + 0}))
    assert "lm_head.weight" not in dict(trainer_for(folder).weights())


def test_a_missing_tensor_is_named(tmp_path):
    folder = rewritten(tiny_model(tmp_path), lambda weights: weights.pop("model.layers.1.self_attn.k_proj.weight"))
    with pytest.raises(UserError, match=r"layers.1.self_attn.k_proj.weight is \[64, 64\].*absent"):
        trainer_for(folder)


def test_a_cut_weights_file_is_named(tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"model.safetensors: no whole safetensors file"):
        trainer_for(tmp_path)


def test_a_restored_trainer_takes_its_hyperparameters_from_the_settings(model_folder, tmp_path):
    def change_after_restoring(**changes):
        trainer = trainer_for(model_folder, **changes)
        Checkpoints(tmp_path, 1, "fp32").restore(trainer)
        trainer.update(made_up_samples())
        return copied(trainer.weights())[name] - saved

    name, first = "model.layers.0.mlp.up_proj.weight", trainer_for(model_folder, lr=0.01)
    first.update(made_up_samples())
    Checkpoints(tmp_path, 1, "fp32").save(first, 1)
    saved = copied(first.weights())[name]
    change = change_after_restoring(lr=0.01)
    assert change.abs().mean() > 1e-3
    expected = 2 * change - 0.02 * 0.5 * saved
    torch.testing.assert_close(change_after_restoring(lr=0.02, weight_decay=0.5), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("updates", [1, 2])
def test_a_withheld_sync_stops_the_job_before_any_weight_changes(model_folder, updates):
    engine = reference_model(model_folder)
    batch = [
        dataclasses.replace(each, logprobs=reference_logprobs(engine, each).tolist()) for each in made_up_samples()
    ]
    trainer = trainer_for(model_folder, lr=0.003, global_batch_size=4 // updates)
    assert trainer.update(batch, are_current=True)["train/updates"] == updates
    before = copied(trainer.weights())
    with pytest.raises(JobError, match=r"over the limit of 0\.15.*no longer reach the engine"):
        trainer.update(batch, are_current=True)
    torch.testing.assert_close(copied(trainer.weights()), before, atol=0, rtol=0)
    assert trainer.update(batch, are_current=False)["train/rollout_logprob_abs_diff"] > 0.15
