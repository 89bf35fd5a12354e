"""A checkpoint's export, made without torch, is the one that its trainer would have written."""

import json
import os
import pickle
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file
from tests.support.families import example_model
from tests.support.jobs import small_job
from tests.support.models import tiny_model
from tests.support.samples import made_up_samples
from tests.support.trainers import export_model, trainer_for

from rollcall.spec import RunFolder, UserError
from rollcall.spec.families import FAMILIES
from rollcall_runner.export import table
from rollcall_runner.export.conversion import convert
from rollcall_runner.export.pieces import NEWEST_VERSION, Damaged
from rollcall_runner.models.view import model_view
from rollcall_runner.models.weight_files import EMBEDDING, HEAD, SINGLE_FILE
from rollcall_runner.training.checkpoint_files import CHECKPOINT_VERSION
from rollcall_runner.training.checkpoints import Checkpoints

pytestmark = pytest.mark.slow


def saved(tmp_path, model, dtype=torch.float32):
    """Trains a step. Returns the checkpoint, and leaves the trainer's own export in `own`."""
    trainer = trainer_for(model, dtype, logp="native")
    trainer.update(made_up_samples())
    Checkpoints(tmp_path / "checkpoints", 1, "fp32").save(trainer, 1)
    export_model(trainer.team, trainer.weights(), model, tmp_path / "own")
    return tmp_path / "checkpoints/step-000001"


def exported(spec, checkpoint, **options):
    (target := checkpoint.with_name(os.urandom(4).hex())).mkdir()
    convert(spec, RunFolder(checkpoint.parents[1]), checkpoint, target, **options)
    return target


def assert_alike(ours, theirs):
    def tensors(folder):
        return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}

    def others(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir() if ".safetensors" not in path.name}

    torch.testing.assert_close(tensors(ours), tensors(theirs), atol=0, rtol=0)
    assert others(ours) == others(theirs)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_in_small_blocks_and_shards(tmp_path, monkeypatch, family):
    model = example_model(tmp_path / "model", family)
    checkpoint = saved(tmp_path, model, torch.bfloat16 if family in ("llama", "glm4_moe") else torch.float32)
    monkeypatch.setattr(table, "BLOCK_BYTES", 3000)
    ours = exported(small_job(tmp_path, model), checkpoint, shard_bytes=10**5)
    assert_alike(ours, tmp_path / "own")
    index = json.loads((ours / "model.safetensors.index.json").read_text())["weight_map"]
    assert index == {name: file.name for file in ours.glob("*.safetensors") for name in load_file(file)}


def test_it_has_the_jobs_changes_to_the_model_and_needs_memory_for_a_block_only(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "source", vocab_size=2**15)
    weights = load_file(model / SINGLE_FILE)
    save_file(weights | {HEAD: weights[EMBEDDING].flip(0)}, model / SINGLE_FILE, {"format": "pt"})
    template = "{% for m in messages %}{{ m.content }}<user>{% endfor %}"
    (tmp_path / "mine.jinja").write_text(template)
    changes = {"max_position_embeddings": 8192}
    checkpoint = saved(tmp_path, model_view(model, tmp_path, template, [2], changes))
    spec = small_job(tmp_path, model, chat_template="mine.jinja", model_config=changes)
    assert_alike(exported(spec, checkpoint), tmp_path / "own")

    monkeypatch.setattr(table, "BLOCK_BYTES", 2**18)
    tracemalloc.start()
    exported(spec, checkpoint)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights[EMBEDDING].nbytes / 2


def test_it_knows_the_newest_format():
    assert NEWEST_VERSION == CHECKPOINT_VERSION


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_damage_and_another_model_are_refused_and_no_code_is_run(tmp_path):
    model = tiny_model(tmp_path / "model")
    checkpoint, spec = saved(tmp_path, model), small_job(tmp_path, model)
    with pytest.raises(UserError, match=r"is not of the model in .*: it has 2 layers"):
        exported(spec, checkpoint, model=tiny_model(tmp_path / "other", num_hidden_layers=3))

    norm = load_file(tmp_path / "own" / SINGLE_FILE)["model.norm.weight"].numpy().tobytes()
    for file in checkpoint.glob("*.distcp"):
        file.write_bytes(file.read_bytes().replace(norm, norm[::-1]))
    with pytest.raises(Damaged, match="distcp: a checksum differs"):
        exported(spec, checkpoint)

    (checkpoint / ".metadata").write_bytes(pickle.dumps(Harmful(tmp_path / "ran")))
    with pytest.raises(Damaged, match="metadata: its checksum differs"):
        exported(spec, checkpoint)
    (checkpoint / "progress.json").write_text('{"version": 1, "steps_done": 1}')
    with pytest.raises(Damaged, match="metadata"):
        exported(spec, checkpoint)
    assert not (tmp_path / "ran").exists()
