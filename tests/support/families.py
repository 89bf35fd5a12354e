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
QWEN3_5 = {
    **{"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 32},
    **{"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2},
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
}
# A family that is missing here fails the tests.
EXAMPLES = {
    "llama": {},
    "mistral": {"sliding_window": 80, "tie_word_embeddings": False},
    "qwen2": {"vocab_size": 1001},
    "qwen3": {},
    "qwen3_moe": MOE,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | MOE | {"shared_expert_intermediate_size": 64, "tie_word_embeddings": False},
    "glm4_moe": GLM,
}
CARRIED = {"glm4_moe": "model.layers.4.eh_proj.weight", "qwen3_5": "mtp.fc.weight"}  # transformers writes neither


def example_model(folder, family, **changes):
    tiny_model(folder, family, **EXAMPLES[family] | changes)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {CARRIED[family]: torch.randn(8, 8).bfloat16()} if family in CARRIED else {}
    for name in tensors:
        if name.endswith("A_log"):  # a new model's heads forget within a token, which would hide a wrong state
            tensors[name] -= 5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
