"""What every row of the table of families must do. test_layouts.py holds the rows' layouts to one process."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tests.support.families import EXAMPLES, example_model
from tests.support.jobs import rl_settings
from tests.support.samples import as_in_a_checkpoint, copied, made_up_samples, reference_model, reference_pass, siblings
from tests.support.trainers import export_model, team, trainer_for

from rollcall.fit.limits import unsupported_model
from rollcall.fit.model_shape import ModelShape
from rollcall.spec.families import FAMILIES
from rollcall_runner.models.view import model_view
from rollcall_runner.models.weight_files import check_weights
from rollcall_runner.rollout.embedded import EmbeddedEngine

GLM_AIR = {
    **{"model_type": "glm4_moe", "vocab_size": 151_552, "hidden_size": 4096, "num_hidden_layers": 46, "head_dim": 128},
    **{"num_attention_heads": 96, "num_key_value_heads": 8, "intermediate_size": 10_944, "attention_bias": True},
    **{"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "partial_rotary_factor": 0.5},
}
_TEXT = {"num_attention_heads": 8, "linear_conv_kernel_dim": 4, "max_position_embeddings": 128}
QWEN3_5 = {"model_type": "qwen3_5", "text_config": EXAMPLES["qwen3_5"] | _TEXT}


def batch():
    """Two samples share their prompt in any family. Their sibling and another are longer than Mistral's window."""
    return made_up_samples() + siblings()


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_checked_counted_trained_synced_and_exported(tmp_path, family):
    folder = example_model(tmp_path / "model", family)
    config, start = json.loads((folder / "config.json").read_text()), stored(folder)
    assert not list(unsupported_model(config, rl_settings()))
    check_weights(folder, config, is_trained=True)
    model = reference_model(folder)
    assert ModelShape.of(config).parameters == sum(
        each.numel() for each in as_in_a_checkpoint(model).values() if each.dim() > 1
    )

    trainer = trainer_for(folder, logp="native", global_batch_size=7)
    logprobs, gradients = reference_pass(model, batch())
    torch.testing.assert_close(trainer.logprobs(batch()), logprobs, atol=2e-5, rtol=1e-5)
    trainer.update(batch())
    ours = {name: gradient for name, gradient in copied(trainer.gradients()).items() if name in gradients}
    torch.testing.assert_close(ours, gradients, atol=2e-6, rtol=1e-4)

    engine = EmbeddedEngine(folder, team().device, torch.float32, "seed")
    engine.load_weights(trainer.weights())
    export_model(trainer.team, trainer.weights(), folder, tmp_path / "hf", shard_bytes=10**5)
    exported = stored(tmp_path / "hf")
    assert {name: each.dtype for name, each in exported.items()} == {name: each.dtype for name, each in start.items()}
    changed = {name for name, each in exported.items() if not each.equal(start[name])}
    assert changed == {name for name, gradient in gradients.items() if gradient.any()}
    assert json.loads((tmp_path / "hf/config.json").read_text()) == config
    after = reference_model(tmp_path / "hf")
    torch.testing.assert_close(copied(engine._model.state_dict().items()), after.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(trainer.logprobs(batch()), reference_pass(after, batch())[0], atol=5e-5, rtol=1e-5)


@pytest.mark.slow
def test_experts_load_from_the_stacks_that_qwen_publishes(tmp_path):
    folder = example_model(tmp_path, "qwen3_5_moe")
    model = reference_model(folder)
    save_file(copied(model.state_dict().items()), folder / "model.safetensors", {"format": "pt"})
    assert any(name.endswith("experts.gate_up_proj") for name in stored(folder))
    check_weights(folder, json.loads((folder / "config.json").read_text()), is_trained=True)
    torch.testing.assert_close(copied(trainer_for(folder).weights()), as_in_a_checkpoint(model), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_gpu_kernels_are_near_fp32(tmp_path, family):
    """Every token goes to every expert, since rounding would otherwise change some routes."""
    everywhere = {"num_experts_per_tok": 8, "topk_group": 4} if "num_experts_per_tok" in EXAMPLES[family] else {}
    folder = example_model(tmp_path, family, **everywhere)
    logprobs, gradients = reference_pass(reference_model(folder), batch())
    trainer = trainer_for(folder, torch.bfloat16, logp="native", global_batch_size=7)
    assert (trainer.logprobs(batch()) - logprobs).abs().mean() < 0.03
    trainer.update(batch())
    ours = copied(trainer.gradients())
    for name, gradient in gradients.items():
        assert (ours[name] - gradient).norm() < 0.1 * gradient.norm(), name


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        (GLM_AIR, {"tp": 8, "ep": 8, "pp": 2, "rollout_tp": 8}, None),
        (GLM_AIR, {"pp": 46}, "leaves its first stage no block with experts"),
        (GLM_AIR, {"ep": 3}, "ep 3 does not divide its 128 experts"),
        (GLM_AIR | {"routed_scaling_factor": "2.5"}, {}, "no valid `routed_scaling_factor`"),
        (QWEN3_5, {"tp": 2, "cp": 2}, None),
        (QWEN3_5, {"cp": 8}, "cp 8 does not divide its 4 delta-net key heads"),
        (QWEN3_5 | {"quantization_config": {"quant_method": "fp8"}}, {}, "sets `quantization_config`"),
        (QWEN3_5, {"max_response_len": 200}, "it has 128 positions"),
        ({"model_type": "mistral", "sliding_window": None}, {}, None),
        ({"model_type": "mistral", "sliding_window": 0}, {}, "no valid `sliding_window`"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, {}, "sets `layer_types`"),
        ({"model_type": "llama", "rope_parameters": {"partial_rotary_factor": 0.5}}, {}, "`partial_rotary_factor`"),
    ],
)
def test_what_a_family_cannot_do_is_refused(config, settings, cause):
    causes = [each.cause for each in unsupported_model(config, rl_settings(**settings))]
    assert [cause in each for each in causes] == ([True] if cause else [])


@pytest.mark.slow
def test_in_training_vllm_is_not_shown_the_copy_in_mistrals_own_format(tmp_path):
    folder = example_model(tmp_path / "source", "mistral")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    weight_map = dict.fromkeys(stored(folder), "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "consolidated.safetensors").touch()
    assert model_view(folder, tmp_path, is_served=True) == folder
    assert [path.name for path in model_view(folder, tmp_path).glob("*.safetensors")] == ["model-00001.safetensors"]
