"""LoRA in one process: what trains, what is saved, and what is exported."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tests.support.adapters import LORA, adapted_pass, read_adapter, stored
from tests.support.families import EXAMPLES, example_model
from tests.support.jobs import small_job
from tests.support.models import tiny_model
from tests.support.samples import copied, made_up_samples, reference_logprobs, reference_model, siblings
from tests.support.trainers import trainer_for
from torch.distributed.checkpoint import FileSystemReader
from torch.utils.flop_counter import FlopCounterMode

from rollcall.fit.disk import Disk
from rollcall.fit.lora import AdapterCounts
from rollcall.spec import RunFolder, UserError
from rollcall.spec.families import FAMILIES
from rollcall_runner.export import merging
from rollcall_runner.export.conversion import convert
from rollcall_runner.models.view import model_view
from rollcall_runner.models.weight_files import EMBEDDING, HEAD, SINGLE_FILE
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.export import export_trained

pytestmark = pytest.mark.slow


def batch():
    return made_up_samples((3, 30), (1.0, -0.5)) + siblings(20, (2, 9))


def trained(folder, dtype=torch.float32, **changes):
    """After an update B is no longer zero, and so A has a gradient too."""
    trainer = trainer_for(folder, dtype, **{"lora": LORA, "logp": "native", "global_batch_size": 4} | changes)
    trainer.update(batch())
    return trainer


def both_exports(tmp_path, trainer, model, view=None, **changes):
    """Gives the job's own export, and that of its checkpoint."""
    spec, run = small_job(tmp_path, model, lora=LORA, **changes), RunFolder(tmp_path)
    Checkpoints(run.checkpoints, 1, "fp32").save(trainer, 1)
    export_trained(trainer, view or model, spec, run)
    (later := tmp_path / "later").mkdir()
    convert(spec, run, run.checkpoints / "step-000001", later, shard_bytes=10**5)
    for name in ("config.json", "adapter/adapter_config.json", "adapter/adapter_model.safetensors"):
        assert (later / name).read_bytes() == (run.export / name).read_bytes(), name
    return run.export, later


def logprobs_of(model):
    with torch.no_grad():
        return torch.cat([reference_logprobs(model, each) for each in batch()])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_adapters_train_as_hand_written_ones_and_are_exported(tmp_path, monkeypatch, family):
    folder = example_model(tmp_path / "model", family)
    trainer = trained(folder, recompute=family in ("llama", "qwen3_moe"))
    monkeypatch.setattr(merging, "BLOCK_BYTES", 3000)
    own, later = both_exports(tmp_path, trainer, folder)
    factors, scale = read_adapter(own / "adapter")
    torch.testing.assert_close(factors, copied(trainer.adapters()), atol=0, rtol=0)
    torch.testing.assert_close(stored(later), stored(own), atol=1e-7, rtol=1e-6)

    logprobs, gradients = adapted_pass(folder, factors, batch(), scale)
    torch.testing.assert_close(trainer.logprobs(batch()), logprobs, atol=5e-5, rtol=1e-5)
    torch.testing.assert_close(logprobs_of(reference_model(own)), logprobs, atol=5e-5, rtol=1e-5)
    trainer.update(batch())
    torch.testing.assert_close(copied(trainer.gradients()), gradients, atol=1e-5, rtol=1e-4)
    assert all(gradient.any() for name, gradient in gradients.items() if ".experts." not in name)

    counts = AdapterCounts.of(trainer.policy.shape, LORA["rank"])
    assert counts.exported == sum(each.numel() for each in factors.values())
    with_gradients = [each for each in trainer.policy.module.parameters() if hasattr(each, "main_grad")]
    assert counts.total == sum(each.numel() for each in with_gradients)
    assert counts.total == sum(len(state.tensors["exp_avg"]) for state in trainer.optimizer.flat_states())


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_in_bf16_on_a_gpu_the_gradients_are_near_fp32(tmp_path, family):
    """Every token goes to every expert, since rounding would otherwise change some routes."""
    everywhere = {"num_experts_per_tok": 8, "topk_group": 4} if "num_experts_per_tok" in EXAMPLES[family] else {}
    folder = example_model(tmp_path, family, **everywhere)
    trainer = trained(folder, torch.bfloat16, logp="fused", lr=1e-3)
    logprobs, gradients = adapted_pass(folder, copied(trainer.adapters()), batch())
    assert (trainer.logprobs(batch()) - logprobs).abs().mean() < 0.03
    trainer.update(batch())
    for name, ours in copied(trainer.gradients()).items():
        assert (ours - gradients[name]).norm() < 0.2 * gradients[name].norm(), name


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_the_adapter(tmp_path, family):
    peft = pytest.importorskip("peft")
    folder = example_model(tmp_path / "model", family)
    own, _ = both_exports(tmp_path, trainer := trained(folder), folder)
    model, ours = peft.PeftModel.from_pretrained(reference_model(folder), own / "adapter"), trainer.logprobs(batch())
    torch.testing.assert_close(logprobs_of(model), ours, atol=5e-5, rtol=1e-5)
    with model.disable_adapter():
        assert (logprobs_of(model) - ours).abs().mean() > 0.1


@pytest.mark.parametrize("family", ["qwen3_5_moe", pytest.param("glm4_moe", marks=pytest.mark.long)])
def test_in_bf16_a_checkpoints_export_rounds_as_the_engine_was_sent(tmp_path, monkeypatch, family):
    folder = example_model(tmp_path / "model", family)
    if family == "qwen3_5_moe":  # as Qwen publishes it, with stacks of experts
        save_file(copied(reference_model(folder).state_dict().items()), folder / SINGLE_FILE, {"format": "pt"})
    monkeypatch.setattr(merging, "BLOCK_BYTES", 3000)
    monkeypatch.setattr("rollcall_runner.training.model.lora.MERGE_CHUNK", 3000)
    own, later = map(stored, both_exports(tmp_path, trained(folder, torch.bfloat16), folder))
    assert {name: each.dtype for name, each in later.items()} == {name: each.dtype for name, each in own.items()}
    # NumPy may add up B A in another order, which moves a sum across its threshold very rarely.
    assert sum(int((later[name] != each).sum()) for name, each in own.items()) < 20


@pytest.mark.parametrize("head", ["only", "its own"])
def test_the_export_finds_the_head_as_the_trainer_did(tmp_path, head):
    model = tiny_model(tmp_path / "source")
    weights = load_file(model / SINGLE_FILE)
    weights[HEAD] = weights.pop(EMBEDDING) if head == "only" else weights[EMBEDDING].flip(0)
    save_file(weights, model / SINGLE_FILE, {"format": "pt"})
    view = model_view(model, tmp_path)
    own, later = both_exports(tmp_path, trained(view), model, view)
    torch.testing.assert_close(stored(later), stored(own), atol=1e-7, rtol=1e-6)


def test_the_reference_is_the_model_without_its_adapters(model_folder):
    trainer = trainer_for(model_folder, lora=LORA, logp="native", kl_coef=0.1)
    assert trainer.update(batch())["train/kl"] < 1e-10 and not trainer._reference
    gap = logprobs_of(reference_model(model_folder)) - trainer.logprobs(batch())
    assert trainer.update(batch())["train/kl"] == pytest.approx(float((gap.exp() - gap - 1).mean()), rel=1e-4)


def test_a_teacher_is_still_a_model_of_its_own(model_folder, tmp_path):
    teacher = tiny_model(tmp_path, initializer_range=0.05)
    trainer = trainer_for(model_folder, lora=LORA, logp="native", algorithm="distill", teacher=str(teacher))
    gap = logprobs_of(reference_model(model_folder)) - logprobs_of(reference_model(teacher))
    assert trainer.update(batch())["train/teacher_kl"] == pytest.approx(float(gap.mean()), rel=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch does not count a Triton kernel's operations")
def test_the_fused_kernel_makes_no_product_for_the_heads_gradient(tmp_path):
    folder, samples, products = tiny_model(tmp_path, vocab_size=2**14), made_up_samples((9, 12), (1.0, -1.0)), {}
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    for name, changes in {"full": {}, "lora": {"lora": LORA}}.items():
        trainer = trainer_for(folder, **changes)
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            trainer.update(samples)
        products[name] = counter.get_total_flops() / (2 * 14 * 64 * 2**14)
        assert trainer.counters.totals()["call_count"] == 1
    assert 1 < products["full"] - products["lora"] < 1.2, products


@pytest.mark.parametrize("optimizer", ["adam", "cpu-adam"])
def test_a_checkpoint_has_only_adapters_and_resumes_bit_for_bit_through_offloading(tmp_path, optimizer):
    folder, settings = tiny_model(tmp_path / "model"), {"optimizer": optimizer}
    trainer = trained(folder, torch.bfloat16, **settings)
    (checkpoints := Checkpoints(tmp_path / "checkpoints", 1, "bf16")).save(trainer, 1)
    saved = FileSystemReader(tmp_path / "checkpoints/step-000001").read_metadata().state_dict_metadata
    assert {key.rpartition(".")[2] for key, each in saved.items() if hasattr(each, "chunks")} == {"lora_A", "lora_B"}
    resumed = trainer_for(folder, torch.bfloat16, lora=LORA, logp="native", seed=1, **settings)
    checkpoints.restore(resumed)
    for _ in range(2):
        resumed.offload_all_but_weights()
        torch.testing.assert_close(copied(resumed.weights()), copied(trainer.weights()), atol=0, rtol=0)
        resumed.offload_weights()
        assert not any(each.untyped_storage().nbytes() for each in resumed.policy.module.parameters())
        resumed.reload()
        for each in (trainer, resumed):
            each.update(batch())
        torch.testing.assert_close(copied(resumed.adapters()), copied(trainer.adapters()), atol=0, rtol=0)


def test_the_disk_estimate_is_what_is_written(tmp_path):
    folder, lora = tiny_model(tmp_path / "model"), {"rank": 256}
    trainer = trained(folder, lora=lora, steps=1)
    spec, run = small_job(tmp_path, folder, lora=lora), RunFolder(tmp_path)
    Checkpoints(run.checkpoints, 1, "fp32").save(trainer, 1)
    export_trained(trainer, folder, spec, run)
    written = sum(path.stat().st_size for path in run.checkpoints.rglob("*"))
    assert Disk.of(trainer.policy.shape, trainer.settings, "fp32").kept == pytest.approx(written, rel=0.05)


def test_adapters_are_never_put_on_other_weights_or_read_as_other_ones(tmp_path):
    folder, other = tiny_model(tmp_path / "model"), tiny_model(tmp_path / "other", initializer_range=0.11)
    (checkpoints := Checkpoints(tmp_path / "checkpoints", 1, "fp32")).save(trained(folder), 1)
    for model, changes, words in [
        (folder, {}, "holds adapters of rank 6 and alpha 10.0, and this job trains the whole model"),
        (folder, {"lora": LORA | {"alpha": 12}}, "this job trains adapters of rank 6 and alpha 12"),
        (other, {"lora": LORA}, "the model's weights are not those that they were trained on"),
    ]:
        with pytest.raises(UserError, match=words):
            checkpoints.restore(trainer_for(model, **changes))

    (tmp_path / "hf").mkdir()
    given = small_job(tmp_path, folder), RunFolder(tmp_path), tmp_path / "checkpoints/step-000001", tmp_path / "hf"
    with pytest.raises(UserError, match=r"its adapters were trained on other weights\. --model names"):
        convert(*given, other)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"The frozen weights come from .* --model names"):
        convert(*given)
    convert(*given, moved)
    config = json.loads((tmp_path / "hf/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(moved)
