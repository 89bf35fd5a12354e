"""Trains with TRL in the folder that `in_trl` has prepared, and writes each step's figures there."""

import functools
import json
import pickle
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow
import torch
from benchmarks.whole_step.gate import wait_for_turn
from benchmarks.whole_step.task import LEARNING_RATE, LONGEST_PROMPT, SAMPLES_PER_PROMPT, Lengths, Step, Task, reward
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation
from vllm import LLM
from vllm.v1.worker.gpu_worker import Worker


def train(task: Task, settings: dict[str, Any], folder: Path) -> None:
    # TRL has no setting for a cache of a fixed size.
    vllm_generation.LLM = lambda **options: LLM(**options | task.engine_memory())
    turn = _Turn()
    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=task.steps,
        gradient_accumulation_steps=task.samples // settings["per_device_train_batch_size"],
        num_generations=SAMPLES_PER_PROMPT,
        max_completion_length=task.response_tokens,
        vllm_max_model_length=LONGEST_PROMPT + task.response_tokens,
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
    trainer = GRPOTrainer(str(task.model_with_stops("trl")), _rewards, args=config, train_dataset=prompts)
    _Clock(trainer, folder / "steps.jsonl")
    (folder / "rest-of-start").write_text(str(_now() - turn.came_at))
    trainer.train()


class _Turn:
    """Holds TRL once vLLM has compiled, and before it allocates its KV cache, so that TRL waits with little memory."""

    def __init__(self) -> None:
        allocate = Worker.initialize_from_config

        def held(*given: Any, **named: Any) -> None:
            torch.cuda.empty_cache()
            wait_for_turn()
            self.came_at = _now()
            allocate(*given, **named)

        Worker.initialize_from_config = held


def _rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [reward(messages[0]["content"], None) for messages in completions]


class _Clock(TrainerCallback):
    """Times TRL's phases. Training is what remains of a step once its samples are scored."""

    def __init__(self, trainer: GRPOTrainer, file: Path) -> None:
        self._file = file
        self._counts: defaultdict[str, float] = defaultdict(float)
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
        parts = {name: self._counts[name] for name in ("generation_s", "weight_sync_s")}
        with self._file.open("a") as file:
            print(json.dumps(asdict(Step(ended, self._lengths, training_s=training_s, **parts))), file=file)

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


if __name__ == "__main__":
    its_task, its_settings = pickle.loads(Path("task.pickle").read_bytes())
    train(its_task, its_settings, Path.cwd())
