"""The Megatron trainer against transformers and the plain formulas."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from tests.support.jobs import small_settings
from tests.support.models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollcall.spec import UserError
from rollcall_kernels import UnsupportedInput
from rollcall_runner.errors import JobError
from rollcall_runner.training import logprobs as logprobs_module
from rollcall_runner.training.batches import MicroBatch, Trajectory
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.export import export_model
from rollcall_runner.training.trainer import Trainer

pytestmark = pytest.mark.slow
# One process holds one kind of process group, so where there is a card these tests use it.
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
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
    "qwen3-yarn": ("qwen3", {"tie_word_embeddings": False, "rope_parameters": YARN_ROPE}),
}


def trainer_for(folder, dtype=torch.float32, **changes):
    return Trainer.from_settings(folder, DEVICE, dtype, small_settings(**{"max_grad_norm": 1e9} | changes))


def trajectories(lengths=(3, 5, 40, 200), advantages=(1.0, -0.5, 0.7, -1.2)):
    rng = random.Random(0)
    made = []
    for length, advantage in zip(lengths, advantages, strict=True):
        ids, cut = [rng.randrange(260) for _ in range(length)], max(1, length // 3)
        made.append(Trajectory(ids[:cut], ids[cut:], [-5.0] * (length - cut), advantage))
    return made


def reference_logprobs(model, trajectory, temperature=1.0):
    ids = torch.tensor(trajectory.prompt_ids + trajectory.response_ids, device=model.device)
    start = len(trajectory.prompt_ids)
    logits = model(ids[None]).logits[0, start - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)


def copied(tensors):
    return {name: tensor.clone() for name, tensor in tensors}


def reference_pass(folder, batch, temperature=1.0):
    model = reference_model(folder)
    logprobs = [reference_logprobs(model, each, temperature) for each in batch]
    tokens = sum(map(len, logprobs))
    (-sum(each.advantage * its.sum() for each, its in zip(batch, logprobs, strict=True)) / tokens).backward()
    return torch.cat(logprobs).detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("logp", ["native", "fused"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_match_transformers(tmp_path, family, logp):
    model_type, changes = FAMILIES[family]
    folder, batch = tiny_model(tmp_path, model_type, **changes), trajectories(advantages=(1.0, 0.0, 0.7, -1.2))
    logprobs, gradients = reference_pass(folder, batch, temperature=0.6)
    trainer = trainer_for(folder, logp=logp, temperature=0.6)

    torch.testing.assert_close(trainer.logprobs(MicroBatch.of(batch, DEVICE)), logprobs, atol=2e-5, rtol=1e-5)
    metrics = trainer.update(batch)
    torch.testing.assert_close(dict(trainer.gradients()), gradients, atol=2e-6, rtol=1e-4)
    assert metrics["train/logprob_mean"] == pytest.approx(float(logprobs.mean()), abs=1e-5)
    assert metrics["train/rollout_logprob_abs_diff"] == pytest.approx(float((logprobs + 5).abs().mean()), abs=1e-5)
    assert metrics["train/rl_kernel_fallback_count"] == 0
    assert metrics["perf/logprob_s"] > 0


@pytest.mark.parametrize("grad_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("logp", ["native", "fused"])
@pytest.mark.parametrize("family", ["llama-tied", "qwen3-yarn"])
def test_bf16_gradients_are_near_fp32s(tmp_path, family, logp, grad_dtype):
    model_type, changes = FAMILIES[family]
    folder, batch = tiny_model(tmp_path, model_type, **changes), trajectories()
    _, gradients = reference_pass(folder, batch)
    trainer = trainer_for(folder, torch.bfloat16, logp=logp, grad_dtype=grad_dtype, max_tokens_per_gpu=200)
    trainer.update(batch)
    for name, ours in trainer.gradients():
        assert (ours - gradients[name]).norm() < 0.06 * gradients[name].norm(), name


def test_gradients_do_not_depend_on_how_the_batch_is_cut(model_folder):
    results = [trainer_for(model_folder, max_tokens_per_gpu=most).update(trajectories()) for most in (256, 200, 3)]
    assert [result["train/rl_kernel_linear_logp_call_count_delta"] for result in results] == [1, 2, 4]
    for key in ("train/loss", "train/grad_norm"):
        assert [result[key] for result in results] == pytest.approx([results[0][key]] * 3, rel=1e-5)


@pytest.mark.parametrize("logp", ["native", "fused"])
def test_two_updates_a_rollout_follow_clipped_grpo_with_adam(model_folder, logp):
    batch = trajectories((20, 30, 25, 35))
    model = reference_model(model_folder)
    adam = torch.optim.Adam(model.parameters(), lr=3e-3)
    old = [reference_logprobs(model, each).detach() for each in batch]
    losses = []
    for part in (slice(0, 2), slice(2, 4)):
        ratios = torch.cat([reference_logprobs(model, each) for each in batch[part]]).sub(torch.cat(old[part])).exp()
        advantages = torch.tensor([each.advantage for each in batch[part] for _ in each.response_ids], device=DEVICE)
        losses.append(-torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.28) * advantages).mean())
        adam.zero_grad()
        losses[-1].backward()
        adam.step()
    assert (ratios < 0.8).any() and (ratios > 1.28).any()

    trainer = trainer_for(model_folder, logp=logp, lr=3e-3, global_batch_size=2)
    metrics = trainer.update(batch)
    assert metrics["train/updates"] == 2
    assert metrics["train/loss"] == pytest.approx(sum(losses).item() / 2, abs=1e-4)
    assert metrics["train/logprob_mean"] == pytest.approx(float(torch.cat(old).mean()), abs=1e-5)
    for name, weight in trainer.weights():
        assert (weight - model.get_parameter(name)).abs().mean() < 1e-5, name


def test_a_step_of_tied_groups_leaves_the_weights(model_folder):
    trainer = trainer_for(model_folder)
    trainer.update(trajectories())
    before = copied(trainer.weights())
    metrics = trainer.update(trajectories(advantages=[0.0] * 4))
    assert (metrics["train/grad_norm"], metrics["train/updates"]) == (0, 0)
    torch.testing.assert_close(dict(trainer.weights()), before, atol=0, rtol=0)


def test_a_non_finite_gradient_never_reaches_the_weights(model_folder):
    trainer = trainer_for(model_folder)
    before = copied(trainer.weights())
    trainer._model.decoder.final_norm.weight.register_hook(lambda gradient: gradient * float("nan"))
    with pytest.raises(JobError, match="not finite"):
        trainer.update(trajectories())
    torch.testing.assert_close(dict(trainer.weights()), before, atol=0, rtol=0)


def test_counters_give_totals_and_deltas(model_folder):
    trainer = trainer_for(model_folder, max_tokens_per_gpu=200)
    trainer.update(trajectories())
    metrics = trainer.update(trajectories((9, 12), (1.0, -1.0)))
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
    metrics = trainer_for(model_folder, logp_strict=False).update(trajectories())
    native = trainer_for(model_folder, logp="native").update(trajectories())
    assert metrics["train/rl_kernel_fallback_count"] == 1
    assert metrics["train/rl_kernel_linear_logp_call_count_total"] == 0
    assert metrics["train/grad_norm"] == pytest.approx(native["train/grad_norm"], rel=1e-5)


def test_strict_mode_fails_instead(model_folder, refusing_kernel):
    with pytest.raises(JobError, match=r"no back end takes it.*logp-strict: false"):
        trainer_for(model_folder).update(trajectories())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_restored_trainer_goes_on_bit_for_bit(model_folder, tmp_path, dtype):
    batch, checkpoints = trajectories((9, 12), (1.0, -1.0)), Checkpoints(tmp_path, interval=1, precision="fp32")
    unbroken = trainer_for(model_folder, dtype)
    for done in (1, 2, 3):
        unbroken.update(batch)
        checkpoints.save(unbroken, done)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000002", "step-000003"]

    resumed = trainer_for(model_folder, dtype)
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
        each.update(trajectories((9, 12), (1.0, -1.0)))
    torch.testing.assert_close(dict(resumed.weights()), dict(trainer.weights()), atol=0, rtol=0)


@pytest.mark.parametrize("shard_size", ["4GB", "100KB"])
def test_transformers_loads_the_export(tmp_path, shard_size):
    folder = tiny_model(tmp_path / "model", "qwen2")
    trainer = trainer_for(folder)
    trainer.update(trajectories())
    export_model(trainer.weights(), folder, AutoTokenizer.from_pretrained(folder), tmp_path / "hf", shard_size)

    batch = trajectories()[2:3]
    ours = trainer.logprobs(MicroBatch.of(batch, DEVICE))
    torch.testing.assert_close(reference_logprobs(reference_model(tmp_path / "hf"), batch[0]), ours)
    torch.testing.assert_close(trainer_for(tmp_path / "hf").logprobs(MicroBatch.of(batch, DEVICE)), ours)
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template
    assert (len(list((tmp_path / "hf").glob("*.safetensors"))) > 1) == (shard_size == "100KB")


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
