"""The shipped Qwen3.5 entry fits, and the estimates count the model as it is published."""

import json

import pytest
from tests.support.project import MASTER, REVISION

from rollcall.config.paths import kit_dir
from rollcall.fit.disk import Disk
from rollcall.fit.model_shape import ModelShape
from rollcall.spec.settings import RlSettings

KEY = "qwen3.5-bf16-h100-vllm"
# Qwen3.5-4B. The sizes are those of vime's scripts/models/qwen3.5-4B.sh and of omegalax's table of Qwen3.5's models.
TEXT = {
    **{"vocab_size": 248_320, "hidden_size": 2560, "num_hidden_layers": 32, "intermediate_size": 9216},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 262_144},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4},
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
CONFIG = {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": TEXT, "vision_config": TOWER}


def test_the_shipped_entry_is_accepted_and_fits(project):
    project.write(MASTER, (kit_dir() / "configs/nvidia-master.yaml").read_text())
    project.write("configs/runners.yaml", (kit_dir() / "configs/runners.yaml").read_text())
    project.write("../hf/hub/models--Qwen--Qwen3.5-4B/refs/main", REVISION)
    project.write(f"../hf/hub/models--Qwen--Qwen3.5-4B/snapshots/{REVISION}/config.json", json.dumps(CONFIG))
    assert [job["memory"]["fits"] for job in project.plan(KEY)] == [True]
    findings = project.check("--select", "fit,topology,image-version")
    assert not [each for each in findings if each["severity"] == "blocking" or "Qwen3.5" in each["message"]]


@pytest.mark.slow
def test_the_disk_estimate_has_all_that_an_export_carries():
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    def matrices(*modules):
        return sum(each.numel() for module in modules for each in module.parameters() if each.dim() > 1)

    def export_bytes(config):
        return Disk.of(ModelShape.of(config), RlSettings({"steps": 1, "save-interval": 0}), "bf16").kept

    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**json.loads(json.dumps(CONFIG))))
    assert export_bytes(CONFIG) == 2 * matrices(model)
    # The block for speculative decoding is one with attention, behind a projection of two states to one.
    draft = matrices(model.model.language_model.layers[3]) + 2 * 2560**2
    with_draft = CONFIG | {"text_config": TEXT | {"mtp_num_hidden_layers": 1}}
    assert export_bytes(with_draft) == 2 * (matrices(model) + draft)
