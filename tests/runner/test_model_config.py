"""`model-config` changes the model as transformers would, in both layouts of config.json, and reaches the export."""

import json
import shutil

import pytest
import torch
from tests.support.samples import made_up_samples, reference_logprobs, reference_model
from tests.support.trainers import export_model, trainer_for
from transformers import AutoModelForCausalLM

from rollcall_runner.models.view import model_view

pytestmark = pytest.mark.slow
OVERRIDES = {"max_position_embeddings": 256, "rope_theta": 500.0, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
MEANT = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LAYOUTS = {
    "transformers 4": {"rope_theta": 1e4, "rope_scaling": None},
    "transformers 5": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trainer_and_export_have_the_changed_model(tmp_path, model_folder, layout):
    source = shutil.copytree(model_folder, tmp_path / "source")
    config = {
        key: value for key, value in json.loads((source / "config.json").read_text()).items() if "rope" not in key
    }
    (source / "config.json").write_text(json.dumps(config | LAYOUTS[layout] | {"max_position_embeddings": 64}))
    meant = AutoModelForCausalLM.from_pretrained(model_folder, max_position_embeddings=256, rope_parameters=dict(MEANT))
    sample = made_up_samples()[3]
    expected = reference_logprobs(meant, sample)
    assert (reference_logprobs(reference_model(source), sample) - expected).abs().max() > 0.1

    view = model_view(source, tmp_path, overrides=OVERRIDES)
    trainer = trainer_for(view)
    export_model(trainer.team, trainer.weights(), view, tmp_path / "hf")
    torch.testing.assert_close(trainer.logprobs([sample]), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(reference_logprobs(reference_model(tmp_path / "hf"), sample), expected)
