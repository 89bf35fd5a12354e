"""Builds the Megatron model that a Hugging Face checkpoint describes, and runs it on Megatron's schedule."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from transformers import AutoConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeRotaryEmbedding

from rollcall.fit.model_shape import ModelShape
from rollcall.spec.settings import RlLora
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.context_parallel import all_tokens
from rollcall_runner.training.model.attention import Packing
from rollcall_runner.training.model.layers import stack_spec
from rollcall_runner.training.model.lora import Lora
from rollcall_runner.training.model.weights import WeightMap
from rollcall_runner.training.model.whole_tensors import Part

Head = Callable[[Any, torch.Tensor, MicroBatch], torch.Tensor]


class Policy:
    """Holds this rank's part of the model. A transformer block is two of its layers: attention, then MLP or experts."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        groups: ProcessGroupCollection,
        recompute: bool,
        lora: RlLora | None = None,
        seed: int = 0,
    ) -> None:
        """Builds the model without its weights, which `load` then reads. `seed` is for the adapters of `lora`."""
        whole_config = AutoConfig.from_pretrained(folder)
        shape, hf_config = ModelShape.of(whole_config.to_dict()), whole_config.get_text_config()
        config = _transformer_config(hf_config, shape, device, dtype, groups, recompute)
        self.vocabulary = hf_config.vocab_size
        self.module = HybridModel(
            config,
            stack_spec(shape.family),
            vocab_size=self.vocabulary + -self.vocabulary % groups.tp.size(),
            max_sequence_length=hf_config.max_position_embeddings,
            hybrid_layer_pattern=_layer_pattern(shape, groups.pp.size()),
            pre_process=groups.pp.rank() == 0,
            post_process=groups.pp.rank() == groups.pp.size() - 1,
            share_embeddings_and_output_weights=shape.tied,
            position_embedding_type="none",  # our attention applies RoPE
            pg_collection=groups,
        ).to(device)
        self.shape = shape
        self._weights = WeightMap(self.module, shape)
        self.lora = Lora(self.module, self._weights.parts, lora, seed) if lora else None
        # ROCm's flash attention lays out its log-sum-exps otherwise, so its passes cannot be merged. All of a
        # shared prompt is read, so it must stay within a window. A delta net's state does not pass from run to run.
        self.longest_shared = 0 if torch.version.hip or shape.family.delta_net else shape.family.window or math.inf
        self._window = shape.family.window
        self._folder = folder
        self._groups = groups
        self._like = torch.empty(0, dtype=dtype, device=device)
        # The RoPE tables are transformers' own, so that each scaling rule is the checkpoint's, in every family.
        # GLM's class is Llama's with `partial_rotary_factor`.
        self._rope = Glm4MoeRotaryEmbedding(hf_config).to(device)

    def load(self) -> None:
        self._weights.load(self._folder)
        if self.lora:
            self.lora.initialize()

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the whole model's tensors, with any adapters merged into them. All ranks must read along."""
        return self._weights.whole.of(self.lora.merged if self.lora else Part.value)

    def gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the whole gradients of the adapters, or without any, of the model."""
        return (self.lora or self._weights).whole.of(Part.gradient)

    def sharded_state(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Describes what a checkpoint holds of the model. That is only the adapters, if it has any."""
        state = self.module.sharded_state_dict(metadata=metadata)
        return {name: each for name, each in state.items() if ".lora_" in name} if self.lora else state

    def forward(self, batch: MicroBatch, head: Head, wrapped: Any = None) -> torch.Tensor:
        """Runs this pipeline stage's part of one forward pass."""
        context = self._groups.cp
        return (wrapped or self.module)(
            batch.tokens[None],
            position_ids=None,
            attention_mask=None,
            packed_seq_params=Packing.of(batch, self._rope, self._window, self._like),
            output_processor=lambda hidden_states, **_: head(self.module, all_tokens(hidden_states, context), batch),
        )

    def run(self, batches: list[MicroBatch], head: Head, trained: Any = None) -> list[torch.Tensor]:
        """Runs the micro-batches, and returns the head's output for each on the last stage.

        Given `trained`, the module in its data-parallel wrapper, the outputs are losses, and the gradient of their
        sum over all replicas is left in its buffers.
        """
        # Megatron averages over micro-batches and replicas, so that is undone.
        scale = len(batches) * self._groups.dp.size()

        def forward_step(remaining: Iterator[MicroBatch], model: Any) -> tuple[torch.Tensor, Any]:
            output = self.forward(next(remaining), head, model)
            return output, lambda output: (output * scale, output.detach())

        if not batches:
            return []
        pipeline = self._groups.pp
        with contextlib.nullcontext() if trained else torch.no_grad():
            return get_forward_backward_func(pp_size=pipeline.size())(
                forward_step_func=forward_step,
                data_iterator=iter(batches),
                model=[trained or self.module],
                num_microbatches=len(batches),
                seq_length=0,  # the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not trained,
                p2p_communicator=P2PCommunicator(pipeline, self.module.config) if pipeline.size() > 1 else None,
                pg_collection=self._groups,
            )


def _layer_pattern(shape: ModelShape, stages: int) -> str:
    """Spells the layers in Megatron's letters."""
    blocks = ["*-"] * (shape.layers - shape.expert_blocks) + ["*E"] * shape.expert_blocks
    return "|".join(map("".join, itertools.batched(blocks, shape.layers // stages)))


def _transformer_config(
    hf_config: Any,
    shape: ModelShape,
    device: torch.device,
    dtype: torch.dtype,
    groups: ProcessGroupCollection,
    recompute: bool,
) -> TransformerConfig:
    on_gpu = device.type == "cuda"
    options: dict[str, Any] = {}
    if experts := shape.family.experts:
        options |= {
            "num_moe_experts": experts.total,
            "moe_ffn_hidden_size": experts.inner,
            "moe_shared_expert_intermediate_size": experts.shared_inner or None,
            "moe_shared_expert_gate": experts.shared_gate,
            "moe_router_topk": experts.per_token,
            "moe_router_pre_softmax": not experts.are_normalised,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
        }
    if recompute:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    return TransformerConfig(
        num_layers=2 * shape.layers,
        hidden_size=shape.hidden,
        ffn_hidden_size=shape.dense_inner or shape.inner,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=hf_config.rms_norm_eps,
        qk_layernorm=shape.family.qk_norm,
        attention_output_gate=shape.family.gated_attention,
        add_qkv_bias=shape.family.qkv_bias,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=not on_gpu,
        cross_entropy_loss_fusion=on_gpu,
        bias_activation_fusion=on_gpu,
        tensor_model_parallel_size=groups.tp.size(),
        sequence_parallel=groups.tp.size() > 1,
        pipeline_model_parallel_size=groups.pp.size(),
        context_parallel_size=groups.cp.size(),
        variable_seq_lengths=True,
        batch_p2p_comm=on_gpu,
        expert_model_parallel_size=groups.ep.size(),
        expert_tensor_parallel_size=1,
        moe_token_dispatcher_type="alltoall",
        **options,
    )
