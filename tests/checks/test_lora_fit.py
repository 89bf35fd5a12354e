"""`check` counts only the adapters' gradients and optimizer state, and no reference model."""

import json

import pytest
from tests.support.jobs import rl_settings
from tests.support.project import MASTER, QWEN3_30B, REVISION

from rollcall.config.paths import kit_dir
from rollcall.fit.disk import Disk
from rollcall.fit.lora import AdapterCounts
from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape

QWEN3_8B = {
    **{"model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 36, "hidden_size": 4096, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 12_288},
}
ENTRY = "qwen3-bf16-h100-vllm-lora"


@pytest.mark.slow
def test_the_shipped_entry_fits_beside_vllm_on_one_gpu_and_only_with_lora(project):
    project.write(f"../hf/hub/models--org--tiny/snapshots/{REVISION}/config.json", json.dumps(QWEN3_8B))
    master = (kit_dir() / "configs/nvidia-master.yaml").read_text().replace("Qwen/Qwen3-8B", "org/tiny")
    project.write(MASTER, master)
    project.write("configs/runners.yaml", (kit_dir() / "configs/runners.yaml").read_text())
    (job,) = project.plan(ENTRY, "--set", "rollout.offload=never", "--set", "kl-coef=0.01")
    assert (job["gpus"], job["memory"]["fits"]) == (1, True)
    assert {finding["severity"] for finding in project.check("--select", "fit,topology")} == {"warning"}
    project.edit("      lora: { rank: 16, alpha: 32 }\n", "")
    assert not project.plan(ENTRY)[0]["memory"]["fits"]


def test_the_estimates_hold_the_frozen_weights_once():
    shape = ModelShape.of(QWEN3_8B)
    settings = rl_settings(lora={"rank": 16}, kl_coef=0.1, gpus=1, rollout={"engine": "vllm", "offload": "always"})
    memory, adapters = Memory(shape, settings, "bf16", 79 * GIB), 43_646_976
    state = {"weights": 2 * (shape.parameters + adapters), "gradients": 4 * adapters, "Adam": 12 * adapters}
    assert {name: size for name, size in memory.trainer_phases()["start-up"].items() if name != "bucket"} == state
    assert memory.host_phases(1)["generation"]["weights"] == 2 * shape.parameters + 2**27
    assert Disk.of(shape, settings, "bf16").kept == 2 * shape.parameters + (14 + 4) * adapters


def test_a_layout_splits_the_adapters_but_for_the_factors_that_tp_copies():
    shape = ModelShape.of(QWEN3_30B)
    memory = Memory(shape, rl_settings(lora={"rank": 16}, gpus=8, tp=4, ep=8), "bf16", 79 * GIB)
    attention, experts = 48 * 16 * (4 * 2048 + (5120 + 4096) / 4), 48 * AdapterCounts.of(shape, 16).block_experts / 8
    assert memory.trainer()["gradients"] == 4 * (attention + experts)
    assert memory.trainer()["Adam"] == 12 * (attention / 2 + experts)
