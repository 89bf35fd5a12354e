"""Runs the task as a user would in Rollcall: with an entry of a master file, and `rollcall run`."""

import contextlib
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import yaml
from benchmarks.whole_step import task as shared
from benchmarks.whole_step.task import CACHES, LEARNING_RATE, LONGEST_PROMPT, SAMPLES_PER_PROMPT, Step, Task
from benchmarks.whole_step.turns import ContenderError, Result, watch
from transformers import AutoTokenizer

from rollcall.spec import RunFolder

RELEASE = "07506c8"
_PACKAGES = ("deploy", "runners", "kernels")
_SPARE_STEPS = 40  # never run: with `max-staleness`, a job's last steps begin no prompts, and would flatter it
_WATCHED = ("rollout/staleness", "rollout/retries", "train/rollout_logprob_abs_diff", "train/probe_logprob_abs_diff")


def release_tree(folder: Path) -> Path:
    """Unpacks the release from the repository's history, unless the folder has it."""
    if not (folder / "deploy").is_dir():
        command = ["git", "archive", RELEASE, *_PACKAGES, "images"]
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=False)
        if archive.returncode:
            raise ContenderError(f"this checkout lacks it. Unpack `git archive {RELEASE}`, and name that in --release")
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


class Job:
    """Starts at once. Its compile caches are its own, so it is cold unless an earlier run has kept its folder."""

    def __init__(self, task: Task, name: str, overrides: list[str], tree: Path | None = None) -> None:
        self._task, self._name, project = task, name, task.folder / name
        self._is_warm, self._is_release, self._held_at = (project / CACHES[0]).exists(), bool(tree), 0.0
        _write_project(task, project)
        self._runs = Path(tempfile.mkdtemp(prefix="runs-", dir=project))
        variables = {"ROLLCALL_RUNS": str(self._runs)} | {each: str(project / each) for each in CACHES}
        # The local queue keeps its locks on the GPUs there, so two jobs with one such folder would not start together.
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        variables["TMPDIR"] = self._scratch.name
        if tree:
            path = [*(str(tree / package) for package in _PACKAGES), *filter(None, [os.environ.get("PYTHONPATH")])]
            variables["PYTHONPATH"] = os.pathsep.join(path)
        command = [sys.executable, "-m", "rollcall", "-C", str(project), "run", "--yes", "--offline"]
        command += [f"--set={each}" for each in overrides]
        self._started = time.time()
        self._command = subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr)

    def hold(self) -> None:
        """Suspends the runner once it has started. Today's logs that before its engine is up, so it takes a step."""
        if self._is_release:
            self._await(lambda folder: "Training from step" in (folder.logs / "job.log").read_text(), "its first step")
            self._held_at = time.time()
        else:
            self._await(lambda folder: "\n" in folder.metrics.read_text(), "the end of its first step")
        self._signal(signal.SIGSTOP)

    def result(self) -> Result:
        """Waits for the task's steps and ends the job. It also gives the seconds from the command to the first."""
        self._signal(signal.SIGCONT)
        goal = f"the end of its {self._task.steps} steps"
        folder = self._await(lambda folder: folder.metrics.read_text().count("\n") >= self._task.steps, goal)
        print(f"The {self._name} job's steps are timed. It is now ended, and shows as failed.", file=sys.stderr)
        self.stop()
        tokenizer, rows = AutoTokenizer.from_pretrained(self._task.model), folder.read_metrics()[: self._task.steps]
        steps = [_step(row, folder.samples / f"step-{row['step']:06}.jsonl", tokenizer) for row in rows]
        first_step_at = self._held_at or steps[0].ended_at - rows[0]["perf/step_s"]
        start = {"start_s": first_step_at - self._started, "caches": "warm" if self._is_warm else "cold"}
        if not self._is_release:  # Connections expire while it is held, so the next steps' retries say nothing.
            del rows[1 : 2 + self._task.staleness]
        highest = {f"{name}_max": max(row[name] for row in rows) for name in _WATCHED if name in rows[0]}
        return steps, start | highest

    def stop(self) -> None:
        while self._command.poll() is None:
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._command.wait(20)
        self._scratch.cleanup()

    def _signal(self, number: signal.Signals) -> None:
        for runner in self._runners():
            with contextlib.suppress(psutil.NoSuchProcess):
                runner.send_signal(number)

    def _runners(self) -> list[psutil.Process]:
        """Finds them by this job's own folder, since the local queue detaches them from the command."""
        found = ((each, each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
        ours = ((each, words) for each, words in found if any(word.startswith(f"{self._runs}/") for word in words))
        return [each for each, words in ours if "rollcall_runner" in words[:4]]

    def _await(self, is_reached: Callable[[RunFolder], bool], goal: str) -> RunFolder:
        def look() -> RunFolder | None:
            for spec in self._runs.glob("*/spec.json"):
                with contextlib.suppress(FileNotFoundError):
                    if is_reached(folder := RunFolder(spec.parent)):
                        return folder
            return None

        return watch(look, lambda: self._command.poll() is not None, self._task.patience_s, goal)


def _write_project(task: Task, project: Path) -> None:
    settings: dict[str, Any] = {
        "data": {"path": str(task.prompts), "prompt-key": "question", "shuffle": False},
        "reward": "task:reward",
        "steps": task.steps + _SPARE_STEPS,
        "prompts-per-step": task.samples // SAMPLES_PER_PROMPT,
        "samples-per-prompt": SAMPLES_PER_PROMPT,
        "max-prompt-len": LONGEST_PROMPT,
        "max-response-len": task.response_tokens,
        "stop-token-ids": task.stop_ids,
        "max-tokens-per-gpu": task.micro_batch_tokens,
        "lr": LEARNING_RATE,
        "rollout": {"gpu-memory-utilization": task.engine_share, "enforce-eager": not task.on_gpu},
    }
    if task.kv_cache_bytes:
        settings["rollout"]["extra-args"] = ["--kv-cache-memory-bytes", str(task.kv_cache_bytes)]
    entry: dict[str, Any] = {"image": "vllm/vllm-openai:v0.26.0", "model": str(task.model), "model-prefix": "step"}
    entry |= {"runner": "here", "precision": "bf16", "framework": "vllm", "multinode": False}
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
        lengths=[
            (len(ids), len(each["completion_ids"])) for ids, each in zip(prompts["input_ids"], samples, strict=True)
        ],
        generation_s=row["perf/rollout_s"],
        training_s=row["perf/train_s"],
        weight_sync_s=row["perf/weight_sync_s"],
        idle_share=row.get("perf/idle_share"),
    )
