"""Builds Megatron's process groups for a parallel layout."""

from __future__ import annotations

import functools

from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from rollcall_runner.runtime.team import Team


@functools.cache
def process_groups(team: Team, tp: int, pp: int, ep: int, cp: int = 1) -> ProcessGroupCollection:
    """Builds the groups. Ranks that tp × pp × cp leaves are data-parallel; experts are split by `ep` alone."""
    on_gpu = team.device.type == "cuda"
    if not on_gpu:
        from rollcall_runner.training import cpu_stand_ins

        cpu_stand_ins.install()
    parallel_state.initialize_model_parallel(
        tp, pp, context_parallel_size=cp, expert_model_parallel_size=ep, expert_tensor_parallel_size=1
    )
    if on_gpu:
        model_parallel_cuda_manual_seed(0)  # the layers insist on a generator, though nothing here is random
    return ProcessGroupCollection.use_mpu_process_groups()
