"""An `sft` job against transformers' cross-entropy, and against itself after a stop."""

import types

import pytest
import torch
from tests.support.models import tiny_chat
from tests.support.samples import copied, reference_model
from tests.support.sft import said, sft_settings, write_rows
from tests.support.trainers import team

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.kept_steps import best_step
from rollcall.spec.settings import RlSettings
from rollcall_runner.sft.job import run_sft
from rollcall_runner.sft.stream import WrittenStream
from rollcall_runner.sft.trainer import SupervisedTrainer
from rollcall_runner.tasks.prompt_sets import load_tables, prompt_sets

pytestmark = pytest.mark.slow
LONG = "Repeat this, which is long enough for two rows to share it in a micro-batch."
TALKS = [
    [said("user", "Hi"), said("assistant", "Hello.")],
    [said("user", LONG), said("assistant", "This.")],
    [said("user", LONG), said("assistant", "Once."), said("user", "Again"), said("assistant", "Twice, then.")],
    [said("system", "Be brief."), said("user", "1+1?"), said("assistant", "2")],
]


@pytest.fixture(autouse=True)
def _rows(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    write_rows(tmp_path / "rows.jsonl", [{"prompt": talk} for talk in TALKS])


def cross_entropy(model, talks):
    """Finds the labels from the template's whole text, apart from the code on trial."""
    tokenizer, rows = tiny_chat().tokenizer, []
    opener, closer = tokenizer.convert_tokens_to_ids(["<assistant>", "<eos>"])
    for talk in talks:
        ids, labels, is_reply = tokenizer.apply_chat_template(talk)["input_ids"], [], False
        for token in ids:
            labels.append(token if is_reply else -100)
            is_reply = token == opener or (is_reply and token != closer)
        rows.append(torch.tensor([ids, labels]).T)
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(model.device)
    return model(input_ids=padded[..., 0].clamp(min=0), labels=padded[..., 1]).loss


@pytest.mark.parametrize(("logp", "most"), [("fused", 8192), ("fused", 100), ("native", 8192)])
def test_loss_and_gradients_are_those_of_transformers(tmp_path, model_folder, logp, most):
    settings = RlSettings(sft_settings(logp=logp, max_tokens_per_gpu=most, max_grad_norm=1e9, prompts_per_step=4))
    rows = prompt_sets(load_tables(settings, tmp_path), tiny_chat(), settings).training
    samples = [sample for (sample,) in WrittenStream(rows, tiny_chat(), settings, {}, is_first=True).take(4)[0]]
    model, trainer = reference_model(model_folder), SupervisedTrainer(team(), model_folder, torch.float32, settings)
    (loss := cross_entropy(model, TALKS)).backward()

    tokens = sum(sample.generated_length for sample in samples)
    assert trainer.summed_loss(samples) / tokens == pytest.approx(loss.item(), abs=1e-5)
    metrics = trainer.update(samples)
    assert metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["train/rl_kernel_linear_logp_token_count_delta"] == tokens * (logp == "fused")
    theirs = {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(copied(trainer.gradients()), theirs, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_a_stopped_job_ends_as_an_unbroken_one_and_logs_the_loss_of_its_export(tmp_path, model_folder, lora):
    held_out = {"a": [[said("user", "Yo"), said("assistant", "Hello!")]], "b": [TALKS[2][2:], TALKS[2][:2], TALKS[0]]}
    for name, talks in held_out.items():
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": talk} for talk in talks])
    sets = {name: {"data": {"path": f"{name}.jsonl"}} for name in held_out}
    settings = sft_settings(
        epochs=2.5,
        prompts_per_step=2,
        lr=3e-3,
        lora=lora,
        lr_schedule={"warm-up": 2, "decay": "linear", "steps": 6},
        eval={"sets": sets, "interval": 2, "trained-problems": "allow"},
    )
    spec = JobSpec("id", "key", "sft", str(model_folder), "fp32", "vllm", 0, 1, settings, project_dir=str(tmp_path))

    def run(name, stops):
        (tmp_path / name / "logs").mkdir(parents=True, exist_ok=True)
        folder, private = RunFolder(tmp_path / name), tmp_path / f"{name}-{stops}"
        private.mkdir(exist_ok=True)
        return folder, run_sft(spec, folder, team(), private, types.SimpleNamespace(received=stops))

    def learned(folder):
        rows = [{k: v for k, v in row.items() if k.endswith(("loss", "lr", "epoch"))} for row in folder.read_metrics()]
        return rows, (folder.export / "model.safetensors").read_bytes()

    whole, summary = run("whole", stops=False)
    for done in (1, 2, 3):  # the last is inside the second epoch
        broken, outcome = run("broken", stops=True)
        assert outcome is None and len(broken.read_metrics()) == done
    assert learned(run("broken", stops=False)[0]) == learned(whole)

    rows, trained = whole.read_metrics(), reference_model(whole.export)
    assert [row["step"] + 1 for row in rows if "eval/loss" in row] == [2, 4, 5] and best_step(rows) == 5
    assert len({row["train/lr"] for row in rows}) > 2 and rows[-1]["rollout/epoch"] == 2.5
    everything = [*held_out["a"], *held_out["b"]]
    expected = {
        "eval_loss_first": cross_entropy(reference_model(model_folder), everything).item(),
        "eval_loss_last": cross_entropy(trained, everything).item(),
        "eval/b/loss": cross_entropy(trained, held_out["b"]).item(),
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert any(whole.export.glob("*/adapter_config.json")) == bool(lora)
    assert summary["eval_loss_last"] < summary["eval_loss_first"]
