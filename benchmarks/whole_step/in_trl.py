"""Runs the task in TRL's GRPOTrainer with colocated vLLM, at the settings that its documentation gives for speed."""

import functools
import importlib.util
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow
import torch
from benchmarks.whole_step.task import LEARNING_RATE, LONGEST_PROMPT, SAMPLES_PER_PROMPT, Lengths, Step, Task, reward
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def fastest_settings(task: Task) -> dict[str, Any]:
    """Returns TRL's fastest settings: bf16 weights and Adam moments (ours are fp32), no recompute, no offloading."""
    per_pass = max(1, task.micro_batch_tokens // task.response_tokens)
    return {
        "model_init_kwargs": {"dtype": "bfloat16", "attn_implementation": "sdpa"},
        "bf16": True,
        "gradient_checkpointing": False,
        "use_liger_kernel": task.on_gpu and importlib.util.find_spec("liger_kernel") is not None,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": max(size for size in range(1, per_pass + 1) if task.samples % size == 0),
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_enable_sleep_mode": False,
        "vllm_importance_sampling_correction": False,
        "beta": 0.0,
    }


def train(task: Task, overrides: dict[str, Any]) -> tuple[list[Step], dict[str, Any]]:
    settings = fastest_settings(task) | overrides
    task.folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="trl-", dir=task.folder))
    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=task.steps,
        gradient_accumulation_steps=task.samples // settings["per_device_train_batch_size"],
        num_generations=SAMPLES_PER_PROMPT,
        max_completion_length=task.response_tokens,
        vllm_max_model_length=LONGEST_PROMPT + task.response_tokens,
        vllm_gpu_memory_utilization=task.engine_share,
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        use_cpu=not task.on_gpu,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in task.questions()]
    prompts = Dataset(pyarrow.Table.from_pylist(rows), fingerprint="prompts")
    trainer = GRPOTrainer(str(task.model_with_stops(folder)), _rewards, args=config, train_dataset=prompts)
    clock = _Clock(trainer)
    trainer.train()
    return clock.steps, settings


def _rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [reward(messages[0]["content"], None) for messages in completions]


class _Clock(TrainerCallback):
    """Times TRL's phases. Training is what remains of a step once its samples are scored."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self.steps: list[Step] = []
        self._counts: Counter[str] = Counter()
        engine = trainer.vllm_generation
        engine.sync_weights = self._timed("weight_sync_s", engine.sync_weights)
        engine.generate = self._timed("generation_s", functools.partial(self._count_tokens, engine.generate))
        trainer._generate_and_score_completions = self._timed("sampling_s", trainer._generate_and_score_completions)
        trainer.add_callback(self)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._counts.clear()
        self._lengths: Lengths = []
        self._began = _now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        ended = _now()
        training_s = ended - self._began - self._counts.pop("sampling_s")
        self.steps.append(Step(ended, self._lengths, **{"weight_sync_s": 0, **self._counts}, training_s=training_s))
        print(f"TRL: {self.steps[-1]}", file=sys.stderr, flush=True)

    def _count_tokens(self, generate: Callable[..., Any], **options: Any) -> Any:
        outputs = generate(**options)
        self._lengths += zip(map(len, outputs[0]), map(len, outputs[1]), strict=True)
        return outputs

    def _timed(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            started, outcome = _now(), call(*arguments, **options)
            self._counts[name] += _now() - started
            return outcome

        return timed


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
