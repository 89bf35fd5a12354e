"""torch.distributed and Megatron's process groups, for a trainer of one process."""

from __future__ import annotations

import atexit
import functools

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed


@functools.cache
def process_groups(device: torch.device) -> ProcessGroupCollection:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        from rollcall_runner.training import cpu_stand_ins

        cpu_stand_ins.install()
    # A store in memory needs no port, so jobs that share a node cannot collide.
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(dist.destroy_process_group)
    parallel_state.initialize_model_parallel()
    if on_gpu:
        model_parallel_cuda_manual_seed(0)  # the layers insist on a generator, though nothing here is random
    return ProcessGroupCollection.use_mpu_process_groups()
