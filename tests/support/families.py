"""A tiny model for each row of the table of families, in the layout in which its makers publish theirs."""

import torch
from safetensors.torch import load_file, save_file
from tests.support.models import tiny_model
from tests.support.samples import MOE

GLM = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5},
    **{"n_group": 4, "topk_group": 2, "attention_bias": True, "use_qk_norm": True, "tie_word_embeddings": False},
    "num_hidden_layers": 4,
}
# A family that is missing here fails the tests.
EXAMPLES = {
    "llama": {},
    "mistral": {"sliding_window": 80, "tie_word_embeddings": False},
    "qwen2": {"vocab_size": 1001},
    "qwen3": {},
    "qwen3_moe": MOE,
    "glm4_moe": GLM,
}
CARRIED = {"glm4_moe": "model.layers.4.eh_proj.weight"}  # transformers writes none of these


def example_model(folder, family, **changes):
    tiny_model(folder, family, **EXAMPLES[family] | changes)
    if family in CARRIED:
        file = folder / "model.safetensors"
        save_file(load_file(file) | {CARRIED[family]: torch.randn(8, 8).bfloat16()}, file, {"format": "pt"})
    return folder
