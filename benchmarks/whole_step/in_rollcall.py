"""Runs the task as a user would in Rollcall: with an entry of a master file, and `rollcall run`."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml
from benchmarks.whole_step import task as shared
from benchmarks.whole_step.task import LEARNING_RATE, LONGEST_PROMPT, SAMPLES_PER_PROMPT, Step, Task
from transformers import AutoTokenizer

from rollcall.spec import RunFolder


def train(task: Task, overrides: list[str]) -> list[Step]:
    project = task.folder / "rollcall"
    _write_project(task, project)
    command = [sys.executable, "-m", "rollcall", "-C", str(project), "run", "--yes", "--offline"]
    command += [f"--set={each}" for each in overrides]
    if subprocess.call(command, env=os.environ | {"ROLLCALL_RUNS": str(project / "runs")}, stdout=sys.stderr):
        sys.exit("Rollcall's side failed: see above.")
    folder = RunFolder(max(project.glob("runs/*/result.json"), key=os.path.getmtime).parent)
    tokenizer = AutoTokenizer.from_pretrained(task.model)
    return [_step(row, folder.samples / f"step-{row['step']:06}.jsonl", tokenizer) for row in folder.read_metrics()]


def _write_project(task: Task, project: Path) -> None:
    settings = {
        "data": {"path": str(task.prompts), "prompt-key": "question", "shuffle": False},
        "reward": "task:reward",
        "steps": task.steps,
        "prompts-per-step": task.samples // SAMPLES_PER_PROMPT,
        "samples-per-prompt": SAMPLES_PER_PROMPT,
        "max-prompt-len": LONGEST_PROMPT,
        "max-response-len": task.response_tokens,
        "max-tokens-per-gpu": task.micro_batch_tokens,
        "lr": LEARNING_RATE,
        "rollout": {"gpu-memory-utilization": task.engine_share, "enforce-eager": not task.on_gpu},
    }
    entry = {"image": "vllm/vllm-openai:v0.26.0", "model": str(task.model), "model-prefix": "step", "runner": "here"}
    entry |= {"precision": "bf16", "framework": "vllm", "multinode": False}
    runner = {"executor": "local", "launcher": "none", "gpus-per-node": int(task.on_gpu)}
    (project / "configs").mkdir(parents=True, exist_ok=True)
    master = {"step-bf16-here-vllm": entry | {"scenarios": {"rl": [{"search-space": [settings]}]}}}
    (project / "configs/step-master.yaml").write_text(yaml.safe_dump(master))
    (project / "configs/runners.yaml").write_text(yaml.safe_dump({"runners": {"here": runner}}))
    (project / "task.py").write_text(inspect.getsource(shared))


def _step(row: dict[str, Any], samples_file: Path, tokenizer: Any) -> Step:
    """Reads one step's figures. A step ends when its samples are on disk, so that writing them counts too."""
    samples = [json.loads(line) for line in samples_file.read_text().splitlines()]
    prompts = tokenizer.apply_chat_template([each["messages"] for each in samples], add_generation_prompt=True)
    return Step(
        ended_at=samples_file.stat().st_mtime,
        prompt_tokens=sum(map(len, prompts["input_ids"])),
        response_tokens=sum(len(each["completion_ids"]) for each in samples),
        generation_s=row["perf/rollout_s"],
        training_s=row["perf/train_s"],
        weight_sync_s=row["perf/weight_sync_s"],
    )
