"""Implements Qwen3.5's gated delta net for packed runs, which Megatron's own takes only on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, set_tensor_model_parallel_attributes
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from rollcall.spec.families import DeltaNet
from rollcall_runner.training.context_parallel import by_heads, by_tokens
from rollcall_runner.training.gpu import short_convolution
from rollcall_runner.training.model.attention import Packing
from rollcall_runner.training.model.delta_rule import delta_rule
from rollcall_runner.training.model.fusing import fused
from rollcall_runner.training.model.norms import RMSNorm


class GatedDeltaNet(MegatronModule):
    """Stores the rows of `DeltaNet.sections` for each key head in turn, so that any layout cuts them alike."""

    def __init__(self, config: Any, net: DeltaNet, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        self._net, self._context, self.tp_group = net, pg_collection.cp, pg_collection.tp
        options = {"config": config, "init_method": config.init_method, "tp_group": self.tp_group}
        options |= {"bias": False, "skip_bias_add": True}
        self.in_proj = ColumnParallelLinear(config.hidden_size, net.width, **options)
        self.out_proj = RowParallelLinear(net.value_width, config.hidden_size, input_is_parallel=True, **options)
        self.norm = RMSNorm(config, net.value_size, config.layernorm_epsilon)

        def split(rows: int, *others: int) -> torch.nn.Parameter:
            parameter = torch.nn.Parameter(
                torch.empty(rows // self.tp_group.size(), *others, dtype=config.params_dtype)
            )
            set_tensor_model_parallel_attributes(parameter, True, 0, 1)
            return parameter

        self.conv1d = split(net.key_heads * sum(net.sections[:3]), 1, net.taps)
        self.A_log, self.dt_bias = split(net.value_heads), split(net.value_heads)

    def forward(self, hidden_states: Tensor, *, packed_seq_params: Packing, **_: Any) -> Any:
        runs, context, sections = packed_seq_params.passes[0].queries, self._context, self._net.sections
        mixed, _bias = self.in_proj(hidden_states)
        mixed = by_heads(mixed.view(len(mixed), -1, sum(sections)), context)
        rows = torch.arange(len(mixed), dtype=runs.starts.dtype, device=mixed.device)
        positions = rows - runs.starts[torch.searchsorted(runs.starts, rows, right=True) - 1]
        taps, *own = (each.chunk(context.size())[context.rank()] for each in (self.conv1d, self.A_log, self.dt_bias))
        if mixed.is_cuda and mixed.dtype != torch.float32 and short_convolution.takes(taps, sections):
            query, key, *by_value, rest = short_convolution.ShortConvolution.apply(mixed, positions, taps, sections)
        else:
            query, key, *by_value, rest = fused(convolved, [mixed, positions], taps, sections)
        value, gate = (each.view(len(mixed), -1, self._net.value_size) for each in by_value)
        inputs = [query, key, value, *fused(_rates, [rest], *own)]
        output = fused(_gated_norm, [delta_rule(inputs, runs), gate], self.norm.weight, self.norm.eps)
        return self.out_proj(by_tokens(output, context).reshape(-1, 1, self._net.value_width // self.tp_group.size()))

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        own, groups = dict(self.named_parameters(recurse=False)), (self.tp_group, metadata["dp_cp_group"])
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | make_sharded_tensors_for_checkpoint(
            own, prefix, dict.fromkeys(own, 0), sharded_offsets, tp_group=groups[0], dp_cp_group=groups[1]
        )


def convolved(mixed: Tensor, positions: Tensor, taps: Tensor, sections: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Does in PyTorch what `ShortConvolution` does."""
    raw, gate, rest = mixed.split([sum(sections[:3]), sections[3], sum(sections[4:])], dim=2)
    taps, reach = taps.view(*raw.shape[1:], -1).float(), taps.shape[2] - 1
    padded = pad(raw, (0, 0, 0, 0, reach, 0))
    # A causal convolution, which stops at the start of each run.
    terms = [
        padded[tap : tap + len(raw)] * taps[..., tap] * (positions >= reach - tap)[:, None, None]
        for tap in range(reach + 1)
    ]
    query, key, value = silu(sum(terms[1:], terms[0])).split(list(sections[:3]), dim=2)
    query, key = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    return tuple(each.to(mixed.dtype).contiguous() for each in (query, key, value, gate, rest))


def _rates(rest: Tensor, log_rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the delta rule's log-decays and betas."""
    beta, step = (each.flatten(1) for each in rest.chunk(2, dim=2))
    return -log_rate.float().exp() * softplus(step.float() + bias), beta.sigmoid()


def _gated_norm(states: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (rms_norm(states.float(), weight.shape, weight.float(), eps) * silu(gate.float())).to(states.dtype)
