"""Wraps Megatron's gradient buffers and its distributed Adam, with fp32 master weights on the GPU or the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from rollcall.spec.settings import RlSettings
from rollcall_runner.training import host_adam
from rollcall_runner.training.checkpoint_shards import FlatState
from rollcall_runner.training.frozen_weights import FrozenWeights
from rollcall_runner.training.gpu.adam import FusedAdam
from rollcall_runner.training.gpu.weight_grads import accumulate_in_gemms


class Optimizer:
    def __init__(self, module: Any, settings: RlSettings, load_weights: Callable[[], None]) -> None:
        """Moves the module's parameters into the buffers, has them loaded there, and takes their master copies."""
        config, groups = module.config, module.pg_collection
        self._on_host = settings.optimizer == "cpu-adam"
        self._has_master_copy = config.bf16
        self._settings = settings
        buffers = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=settings.grad_dtype == "fp32"
        )
        _release(module)
        self._frozen = FrozenWeights([each for each in module.parameters() if not each.requires_grad])
        self.wrapped = DistributedDataParallel(config, buffers, module, pg_collection=groups)
        load_weights()
        is_tuned = config.bf16 and next(module.parameters()).is_cuda and not torch.version.hip
        if is_tuned:
            accumulate_in_gemms(module)
        self._buffers = self.wrapped.buffers + self.wrapped.expert_parallel_buffers
        # One rank has nothing to exchange, and its GPU would idle while Megatron looks through the parameters.
        config.finalize_model_grads_func = finalize_model_grads if torch.distributed.get_world_size() > 1 else None
        adam = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            clip_grad=settings.max_grad_norm,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
            optimizer_cpu_offload=self._on_host,
            use_precision_aware_optimizer=self._on_host,
        )
        host_adam.install()
        self._adam = get_megatron_optimizer(adam, [self.wrapped], use_gloo_process_groups=False, pg_collection=groups)
        for group in self._adam.param_groups:
            group["fused"] = True  # without Transformer Engine, Megatron takes PyTorch's Adam at its slow default
        self._complete_state()
        self._fused = FusedAdam(self._adam) if is_tuned and not self._on_host else None

    def zero_gradients(self) -> None:
        self.wrapped.zero_grad_buffer()
        self._adam.zero_grad()

    def gradient_size(self) -> float:
        """Gives a number that is finite if the gradients are, since Megatron's own test passes NaN. All ranks call."""
        if self._fused:
            self._norm = self._fused.norm()
            return self._norm
        return sum(float(buffer.grad_data.sum()) for buffer in self._buffers)

    def gather_gradients(self) -> None:
        """All-gathers the gradients, since after a backward pass each replica holds only its own shard."""
        for buffer in self._buffers:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                shard = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                torch.distributed.all_gather_into_tensor(bucket.grad_data, shard, group)

    def step(self, lr: float) -> float:
        """Updates the weights, and returns the gradient's norm before clipping. Call `gradient_size` first."""
        self._set_hyperparameters(lr)
        if self._fused:
            self._fused.step(self._norm, self._settings.max_grad_norm)
            return self._norm
        _, norm, _ = self._adam.step()
        self._adam.zero_grad()  # frees the fp32 copy of bf16 gradients
        return float(norm)

    def flat_states(self) -> Iterator[FlatState]:
        """Yields views of this rank's share of the fp32 weights and the moments."""
        for part in self._adam.chained_optimizers:
            for parameter, (group, place) in part.model_param_group_index_map.items():
                own = part.optimizer.param_groups[group]["params"][place]
                state = part.optimizer.state[own]
                tensors = {name: state[name] for name in ("exp_avg", "exp_avg_sq")}
                start = part._get_model_param_range_map(parameter)["param"].start
                yield FlatState(parameter, start, tensors | {"weight": state.get(host_adam.MASTER, own).detach()})

    def step_counters(self) -> list[torch.Tensor]:
        """Returns each parameter's count of updates. They are all equal."""
        return [state["step"] for part in self._adam.chained_optimizers for state in part.optimizer.state.values()]

    def former_state(self, model_state: dict[str, Any], metadata: dict[str, Any]) -> Any:
        """Describes the state as checkpoints before version 3 hold it, which only a change of replicas survives."""
        metadata = metadata | {"distrib_optim_sharding_type": "dp_reshardable"}
        return self._adam.sharded_state_dict(model_state, is_loading=True, metadata=metadata)

    def load_former_state(self, state: dict[Any, Any]) -> None:
        """Loads a state that `former_state` described.

        Of its parameter groups only the step counts; the rest are settings, which may change.
        """
        parts = self._adam.chained_optimizers
        for number, part in enumerate(parts):
            saved = (state[number] if len(parts) > 1 else state)["optimizer"]
            step = saved["param_groups"][0]["step"]
            saved["param_groups"] = [group | {"step": step} for group in part.optimizer.param_groups]
        self._adam.load_state_dict(state)
        self._complete_state()

    def offload_all_but_weights(self) -> None:
        if self._has_master_copy and not self._on_host:
            self._adam.offload_to_cpu()
        self._offload_buffers(move_params=False)

    def offload_weights(self) -> None:
        for buffer in self._buffers:
            if buffer.param_data_cpu is None:  # Megatron would make one copy, and then pin another
                weights = buffer.param_data
                buffer.param_data_cpu = torch.empty_like(weights, device="cpu", pin_memory=weights.is_cuda)
        self._frozen.offload()
        self._offload_buffers(move_params=True)

    def reload(self) -> None:
        self._frozen.reload()
        for buffer in self._buffers:
            buffer.reload_from_cpu()
        if self._has_master_copy and not self._on_host:
            self._adam.restore_from_cpu()

    def _offload_buffers(self, move_params: bool) -> None:
        for buffer in self._buffers:
            buffer.offload_to_cpu(move_params=move_params)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def _set_hyperparameters(self, lr: float) -> None:
        """Sets each group's hyperparameters. Only Megatron's scheduler would apply `wd_mult` to norms and biases."""
        betas = self._settings.adam_betas
        for group in self._adam.param_groups:
            group["lr"], group["weight_decay"] = lr, self._settings.weight_decay * group["wd_mult"]
            group["betas"] = float(betas.first), float(betas.second)

    def _complete_state(self) -> None:
        """Fills two gaps between the state that Megatron expects and that of PyTorch's Adam.

        PyTorch makes its state at the first update, but Megatron cannot save or load without it. And Megatron's load
        leaves all parameters one step counter, which PyTorch would then advance once for each.
        """
        for adam in (part.optimizer for part in self._adam.chained_optimizers):
            for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
                state = adam.state[parameter]
                if self._on_host and not state:
                    state[host_adam.MASTER] = parameter.to("cpu", torch.float32, copy=True)
                master = state.get(host_adam.MASTER, parameter)
                state["step"] = torch.tensor(float(state.get("step", 0)), device=master.device)
                for moment in ("exp_avg", "exp_avg_sq"):
                    if moment not in state:
                        state[moment] = torch.zeros_like(master)


def _release(module: torch.nn.Module) -> None:
    """Leaves each parameter its shape and one element, since Megatron allocates its buffers before it frees them."""
    for parameter in module.parameters():
        parameter.data = parameter.new_empty_strided(parameter.shape, [0] * parameter.dim())
    torch.cuda.empty_cache()
