"""Runs the task in TRL's GRPOTrainer with colocated vLLM, at the settings that its documentation gives for speed."""

import importlib.util
import pickle
import sys
from typing import Any

from benchmarks.whole_step.peer import Peer
from benchmarks.whole_step.task import Step, Task
from benchmarks.whole_step.turns import Result

COMMAND = (sys.executable, "-m", "benchmarks.whole_step.trl_process")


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
        "generation_kwargs": {"detokenize": False},  # TRL decodes the ids itself.
        "beta": 0.0,
    }


class Job(Peer):
    """Starts at once."""

    def __init__(self, task: Task, overrides: dict[str, Any]) -> None:
        super().__init__(task, "trl")
        self._settings = fastest_settings(task) | overrides
        (self.folder / "task.pickle").write_bytes(pickle.dumps((task, self._settings)))
        self.launch(COMMAND, {})

    def result(self) -> Result:
        lines, start = self.take_steps(self.folder / "steps.jsonl")
        start["start_s"] += float((self.folder / "rest-of-start").read_text())
        return [Step(**line) for _, line in lines], start | {"settings": self._settings}
