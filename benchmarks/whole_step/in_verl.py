"""Runs the task in verl 0.9.1 with FSDP2 and colocated vLLM, at the fastest settings that we have found."""

import importlib.util
import json
import math
import sys
from pathlib import Path
from typing import Any

import pyarrow.parquet
import yaml
from benchmarks.whole_step.peer import Peer
from benchmarks.whole_step.task import LEARNING_RATE, LONGEST_PROMPT, SAMPLES_PER_PROMPT, Step, Task
from benchmarks.whole_step.turns import Result

COMMAND = (sys.executable, "-m", "verl.trainer.main_ppo")
_HOOKS = Path(__file__).resolve().with_name("verl_hooks.py")
_MODEL, _ACTOR, _ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then stays on loopback.
    "VLLM_DISABLE_COMPILE_CACHE": "0",  # verl turns it off for fear of engines that share it.
    "LIGER_KERNEL_IMPL_ROPE": "nvidia-triton",  # Only the head's kernel in CuTe has been timed.
    # Ray's own limits are too short where other contenders start on the same cores.
    **{"RAY_raylet_start_wait_time_s": "300", "RAY_worker_register_timeout_seconds": "300"},
    "RAY_agent_register_timeout_ms": "300000",
}


def fastest_settings(task: Task) -> dict[str, Any]:
    """Returns what differs from verl's defaults for the sake of speed. Its weights and moments stay fp32, like ours."""
    has_liger, has_cute = (importlib.util.find_spec(name) is not None for name in ("liger_kernel", "cutlass"))
    settings: dict[str, Any] = {
        "algorithm.rollout_correction.bypass_mode": True,  # the engine's log-probs, in place of a further pass
        f"{_MODEL}.enable_gradient_checkpointing": False,
        f"{_MODEL}.use_liger": has_liger,
        f"{_MODEL}.use_fused_kernels": True,
        f"{_MODEL}.fused_kernel_options.impl_backend": "liger" if has_liger and has_cute else "triton",
        f"{_ACTOR}.strategy": "fsdp2",
        f"{_ACTOR}.fsdp_config.reshard_after_forward": False,
        f"{_ACTOR}.fsdp_config.use_no_sync_for_gradient_accumulation": True,
        f"{_ACTOR}.pad_to_length": True,  # Triton would else compile again for a rare aligned length.
        f"{_ACTOR}.fsdp_config.pad_to_length_bucket": 16,
        f"{_ACTOR}.use_dynamic_bsz": True,
        f"{_ACTOR}.optim.override_optimizer_config": {"fused": True},
        f"{_ROLLOUT}.free_cache_engine": False,
        f"{_ROLLOUT}.max_num_seqs": task.samples,
        f"+{_ROLLOUT}.engine_kwargs.vllm.stream_interval": task.response_tokens,  # verl reads only the last output
        f"{_ROLLOUT}.agent.default_agent_loop": "tokens_only",
        f"{_ROLLOUT}.agent.num_workers": 4,  # With these three counts, its processes fit 16 cores.
        "reward.num_workers": 2,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 2,
        "trainer.v1.sampler.custom_sampler.name": "OnPolicySampler",
    }
    if not importlib.util.find_spec("flash_attn"):
        settings[f"+{_MODEL}.override_config.attn_implementation"] = "packed"
    return settings | (_asynchronous(task) if task.staleness else {})


def _asynchronous(task: Task) -> dict[str, Any]:
    """Gives verl the bound that Rollcall has, and as many prompts in hand. Its other such modes need a second GPU."""
    ahead = math.ceil(task.staleness / 2)
    in_hand = (1 + ahead) * task.samples
    return {
        "trainer.v1.trainer_mode": "colocate_async",
        "trainer.v1.colocate_async.num_warmup_batches": ahead,
        "trainer.v1.sampler.max_off_policy_threshold": task.staleness + 1,  # it counts the current weights too
        "trainer.v1.sampler.max_off_policy_strategy": "wait",  # its default drops long replies
        "trainer.v1.sampler.custom_sampler.name": "StaleSampler",
        f"{_ROLLOUT}.max_num_seqs": in_hand,
        f"{_ROLLOUT}.cudagraph_capture_sizes": sorted({1, 2, 4, 8, *range(16, in_hand, 16), in_hand}),
    }


def prepare(task: Task, folder: Path) -> list[str]:
    """Writes verl's inputs into the folder, and returns its arguments."""
    rows = [
        {"data_source": "step", "prompt": [{"role": "user", "content": text}], "reward_model": {"ground_truth": ""}}
        | {"extra_info": {"index": number}}
        for number, text in enumerate(task.questions())
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), prompts := folder / "prompts.parquet")
    loop = {"name": "tokens_only", "_target_": f"{__package__}.{_HOOKS.stem}.TokensOnly"}
    (loops := folder / "agent-loops.yaml").write_text(yaml.safe_dump([loop]))
    settings: dict[str, Any] = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": prompts,
        "data.val_files": prompts,
        "data.train_batch_size": task.samples // SAMPLES_PER_PROMPT,
        "data.shuffle": False,
        "data.dataloader_num_workers": 0,
        "data.max_prompt_length": LONGEST_PROMPT,
        "data.max_response_length": task.response_tokens,
        f"{_MODEL}.path": task.model_with_stops("verl"),
        f"{_MODEL}.external_lib": [f"{__package__}.verl_model", f"{__package__}.verl_server"],
        f"{_ACTOR}.optim.lr": LEARNING_RATE,
        f"{_ACTOR}.ppo_mini_batch_size": task.samples // SAMPLES_PER_PROMPT,
        f"{_ACTOR}.ppo_max_token_len_per_gpu": task.micro_batch_tokens,
        f"{_ROLLOUT}.name": "vllm",
        f"{_ROLLOUT}.n": SAMPLES_PER_PROMPT,
        f"{_ROLLOUT}.tensor_model_parallel_size": 1,
        f"{_ROLLOUT}.max_model_len": LONGEST_PROMPT + task.response_tokens,
        **{f"+{_ROLLOUT}.engine_kwargs.vllm.{name}": value for name, value in task.engine_memory().items()},
        f"+{_ROLLOUT}.agent.agent_loop_manager_class": f"{__package__}.{_HOOKS.stem}.HeldManager",
        f"{_ROLLOUT}.agent.agent_loop_config_path": loops,
        "reward.custom_reward_function.path": _HOOKS,
        "trainer.v1.sampler.custom_sampler.path": _HOOKS,
        "+trainer.v1.sampler.sampler_kwargs.lengths": folder / "lengths.jsonl",
        "trainer.n_gpus_per_node": 1,
        "trainer.logger": ["console", "file"],
        "trainer.val_before_train": False,
        "trainer.total_training_steps": task.steps,
        "+ray_kwargs.ray_init.include_dashboard": False,
        "+ray_kwargs.ray_init._node_ip_address": "127.0.0.1",
    }
    return [f"{name}={_for_hydra(value)}" for name, value in (settings | fastest_settings(task)).items()]


def _for_hydra(value: Any) -> str:
    if isinstance(value, dict):  # Its grammar has no quoted keys.
        return "{" + ",".join(f"{key}:{_for_hydra(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)


class Job(Peer):
    """Starts at once."""

    def __init__(self, task: Task, overrides: list[str]) -> None:
        super().__init__(task, "verl")
        self._overrides, self._metrics = overrides, self.folder / "metrics.jsonl"
        command = [*COMMAND, *prepare(task, self.folder), *overrides]
        self.launch(command, _VARIABLES | {"VERL_FILE_LOGGER_PATH": str(self._metrics)})

    def result(self) -> Result:
        lines, start = self.take_steps(self._metrics)
        lengths = map(json.loads, (self.folder / "lengths.jsonl").read_text().splitlines())
        steps = [_step(at, line["data"], next(lengths)) for at, line in lines]
        oldest = max(line["data"]["training/off_policy/trajectory_staleness_worst/max"] for _, line in lines)
        given = {"settings": fastest_settings(self.task), "overrides": self._overrides}
        return steps, start | {"staleness_max": oldest} | given


def _step(ended_at: float, row: dict[str, float], lengths: list[list[int]]) -> Step:
    return Step(
        ended_at=ended_at,
        lengths=[(prompt, response) for prompt, response in lengths],
        generation_s=row["timing_s/gen"],
        training_s=sum(row[f"timing_s/{part}"] for part in ("old_log_prob", "adv", "update_actor")),
        weight_sync_s=row["timing_s/update_weights"],
    )
