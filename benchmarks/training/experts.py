"""Times forward and backward through a few blocks of Qwen3-30B-A3B: ours, and Megatron's local layers.

    python -m benchmarks.training.experts [--tokens N]

The head and the optimizer, which the two would share, are left out. The local layers refuse packed sequences, so they
get one padded batch. Only ours add the experts' gradients to an fp32 buffer, as a job does.
"""

import dataclasses
from typing import Any

import torch
from benchmarks.training import workload
from benchmarks.training.step import HOPPER_PEAK_FLOPS
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from torch.nn.utils.rnn import pad_sequence

from rollcall.fit.model_shape import ModelShape
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.model.experts import GroupedExperts
from rollcall_runner.training.model.policy import Policy
from rollcall_runner.training.process_groups import process_groups


def local_layers(ours: Any) -> Any:
    config = dataclasses.replace(ours.config, num_layers=ours.config.num_layers // 2, perform_initialization=True)
    config.masked_softmax_fusion = False  # it needs Apex
    spec = get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=True, normalization="RMSNorm")
    model = GPTModel(config, spec, workload.VOCABULARY, 4096, position_embedding_type="rope", post_process=False)
    return model.to(workload.team().device, torch.bfloat16)


def compare(name: str, tokens: int, rounds: int) -> dict[str, dict[str, float]]:
    team, batch = workload.team(), workload.mixed_lengths(tokens)
    groups = process_groups(team, tp=1, pp=1, ep=1)
    policy = Policy(workload.checkpoint(name), team.device, torch.bfloat16, groups, recompute=False)
    policy.load()
    local, packed = local_layers(policy.module), MicroBatch.of(batch, team.device)
    padded = pad_sequence(list(packed.tokens.split(packed.lengths)), batch_first=True)

    for stack in (each for each in policy.module.modules() if isinstance(each, GroupedExperts)):
        stack.gradient_accumulation_fusion = True
        for weight in stack.parameters():
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)

    def ours() -> None:
        policy.forward(packed, lambda _, hidden, __: hidden.float().square().mean()).backward()
        policy.module.zero_grad()

    def theirs() -> None:
        local(padded, None, None).float().square().mean().backward()
        local.zero_grad()

    figures = workload.race({"ours": ours, "local layers": theirs}, rounds)
    flops = _useful_flops(policy.shape, packed.lengths)
    return {label: row | {"mfu": flops / (row["ms"] / 1000) / HOPPER_PEAK_FLOPS} for label, row in figures.items()}


def _useful_flops(model: ModelShape, lengths: list[int]) -> float:
    """Counts only the experts that a token goes to, and neither padding nor the masked half of the attention."""
    active = model.block_without_experts + model.block_experts * model.experts_per_token / model.experts
    return 6 * model.layers * (active * sum(lengths) + model.heads * model.head_size * sum(n**2 for n in lengths))


def main() -> None:
    mixtures = [name for name, config in workload.MODELS.items() if "num_experts" in config]
    workload.run_command(__doc__, compare, mixtures, model=mixtures[0], rounds=7)


if __name__ == "__main__":
    main()
