"""A job gets the weights that transformers would load, or is refused before the queue; its export keeps the rest."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tests.support.jobs import small_job
from tests.support.models import tiny_model
from tests.support.samples import MOE, made_up_samples, reference_logprobs, reference_model
from tests.support.trainers import export_model, trainer_for
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollcall_runner.models.view import model_view
from rollcall_runner.models.weight_files import EMBEDDING, HEAD, INDEX, SINGLE_FILE
from rollcall_runner.preflight import problems

pytestmark = pytest.mark.slow
SECOND = "model-00002-of-00002.safetensors"


def save_shards(folder, weights):
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def stale_shards(folder, weights):
    save_shards(folder, {name: -tensor for name, tensor in weights.items()})


def stale_index(folder, weights):
    stale_shards(folder, weights)
    (folder / SECOND).unlink()


IRREGULAR = {
    "stale shards": stale_shards,
    "stale index": stale_index,
    "only the head": lambda _, weights: weights.update({HEAD: weights.pop(EMBEDDING)}),
    "another head": lambda _, weights: weights.update({HEAD: weights[EMBEDDING].flip(0)}),
    "the same head": lambda _, weights: weights.update({HEAD: weights[EMBEDDING].clone()}),
}


@pytest.mark.parametrize("kind", IRREGULAR)
def test_trainer_and_export_have_the_weights_that_transformers_loads(tmp_path, kind):
    source = tiny_model(tmp_path / "source")
    weights = load_file(source / SINGLE_FILE)
    IRREGULAR[kind](source, weights)
    save_file(weights, source / SINGLE_FILE, {"format": "pt"})
    assert not list(problems(small_job(tmp_path, source)))

    view, (sample, *_) = model_view(source, tmp_path), made_up_samples()
    trainer, expected = trainer_for(view), reference_logprobs(reference_model(source), sample)
    export_model(trainer.team, trainer.weights(), view, tmp_path / "hf")
    torch.testing.assert_close(trainer.logprobs([sample]).cpu(), expected.cpu(), atol=1e-4, rtol=1e-4)
    for folder in (view, tmp_path / "hf"):
        torch.testing.assert_close(reference_logprobs(reference_model(folder), sample), expected)
    assert json.loads((tmp_path / "hf/config.json").read_text())["tie_word_embeddings"] == (kind != "another head")


def without(file, name):
    save_file({key: tensor for key, tensor in load_file(file).items() if key != name}, file)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SECOND, lambda path: path.unlink(), "it is missing"),
        (SECOND, lambda path: path.write_bytes(path.read_bytes()[:-100]), "no whole safetensors file"),
        (SECOND, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (SECOND, lambda path: without(path, "model.layers.1.mlp.up_proj.weight"), "lacks model.layers.1.mlp.up_proj"),
        (INDEX, lambda path: path.write_text("{"), "no index of weights"),
        ("tokenizer.json", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs"),
        ("config.json", lambda path: path.write_text("\ufeff" + path.read_text()), "byte-order mark"),
        ("generation_config.json", lambda path: path.write_text("{"), "cannot read"),
    ],
)
def test_a_damaged_file_is_named_before_the_queue(tmp_path, name, damage, message):
    folder = tiny_model(tmp_path / "model")
    weights = load_file(folder / SINGLE_FILE)
    first = sorted(weights, key=lambda key: key != "model.layers.1.mlp.up_proj.weight")
    save_shards(folder, {key: weights[key] for key in [first[-1], *first[:-1]]})
    (folder / SINGLE_FILE).unlink()
    damage(folder / name)
    (problem,) = problems(small_job(tmp_path, folder))
    assert name in problem
    assert message in problem


def test_the_export_keeps_the_sources_own_files(tmp_path):
    source = tiny_model(tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "torch_dtype": "bfloat16"}
    (source / "config.json").write_text(json.dumps(config))
    (source / "special_tokens_map.json").write_text('{"eos_token": "<eos>"}')
    trainer = trainer_for(source)
    export_model(trainer.team, trainer.weights(), source, tmp_path / "hf")

    assert json.loads((tmp_path / "hf/config.json").read_text()) == config | {"torch_dtype": "float32"}
    for path in set(source.iterdir()) - {source / "config.json", source / SINGLE_FILE}:
        assert (tmp_path / "hf" / path.name).read_bytes() == path.read_bytes()


def test_the_export_is_prompted_and_stops_as_it_was_trained(tmp_path):
    view = model_view(tiny_model(tmp_path / "source"), tmp_path, template="mine", turn_ends=[2])
    trainer = trainer_for(view)
    export_model(trainer.team, trainer.weights(), view, tmp_path / "hf")
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == "mine"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "hf").generation_config.eos_token_id == [0, 2]
    assert not any(path.is_symlink() for path in (tmp_path / "hf").iterdir())


def test_experts_that_are_stored_as_one_tensor_are_refused_with_advice_that_works(tmp_path):
    folder = tiny_model(tmp_path / "fused", "qwen3_moe", **MOE)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder, save_original_format=False)
    (problem,) = problems(small_job(tmp_path, folder))
    assert "holds all experts of a layer" in problem
    again = tmp_path / "again"
    AutoTokenizer.from_pretrained(folder).save_pretrained(again)
    rebuilt = AutoModelForCausalLM.from_config(model.config)
    rebuilt.load_state_dict(AutoModelForCausalLM.from_pretrained(folder).state_dict())
    rebuilt.save_pretrained(again)
    assert not list(problems(small_job(tmp_path, again)))
