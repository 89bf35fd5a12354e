"""Builds the Megatron model that a Hugging Face config describes."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rollcall_runner.training.layers import stack_spec


def build_model(
    hf_config: Any, device: torch.device, dtype: torch.dtype, groups: ProcessGroupCollection
) -> HybridModel:
    """Its weights are not initialised. A transformer block is two of its layers: attention (*), then MLP (-)."""
    on_gpu = device.type == "cuda"
    config = TransformerConfig(
        num_layers=2 * hf_config.num_hidden_layers,
        hidden_size=hf_config.hidden_size,
        ffn_hidden_size=hf_config.intermediate_size,
        num_attention_heads=hf_config.num_attention_heads,
        num_query_groups=hf_config.num_key_value_heads,
        kv_channels=getattr(hf_config, "head_dim", None) or hf_config.hidden_size // hf_config.num_attention_heads,
        normalization="RMSNorm",
        layernorm_epsilon=hf_config.rms_norm_eps,
        qk_layernorm=hf_config.model_type == "qwen3",
        add_qkv_bias=hf_config.model_type == "qwen2",
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=not on_gpu,
        cross_entropy_loss_fusion=on_gpu,
    )
    model = HybridModel(
        config,
        stack_spec(config.qk_layernorm),
        vocab_size=hf_config.vocab_size,
        max_sequence_length=hf_config.max_position_embeddings,
        hybrid_layer_pattern="*-" * hf_config.num_hidden_layers,
        share_embeddings_and_output_weights=hf_config.tie_word_embeddings,
        position_embedding_type="none",  # PackedAttention applies RoPE
        pg_collection=groups,
    )
    return model.to(device)


def build_rope(hf_config: Any, device: torch.device) -> torch.nn.Module:
    """transformers' own tables, so that each scaling rule is the checkpoint's. The three families share them."""
    return LlamaRotaryEmbedding(hf_config).to(device)
