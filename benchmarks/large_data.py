"""Measures what a large data file adds to `rollcall submit` and to the start of its job.

.venv/bin/python -m benchmarks.large_data
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from tests.support.sweeps import SweepProject, wait_for

TEXT = (
    "the farmer sells each crate of apples for twice what a basket costs and keeps one third at home while her "
    "neighbour buys seven more every week how many are left after days if half spoil dollars total"
)
WORDS = TEXT.split()
ROW_BYTES = 1000


def write_model(folder: Path, tokenizer_name: str) -> None:
    from tests.support.models import tiny_model
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(tiny_model(folder, vocab_size=len(tokenizer)))


def write_rows(path: Path, count: int) -> None:
    """No two prompts are the same, so that each must be tokenised."""
    chance = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            text = f"Problem {number}: {' '.join(chance.choices(WORDS, k=250))}"[: ROW_BYTES - 35]
            file.write(json.dumps({"prompt": text, "answer": str(number)}) + "\n")


def submit(project: SweepProject) -> tuple[float, float, int]:
    """Returns seconds, CPU seconds, and the most memory that `submit` and its preflight held together."""
    started, before, peak = time.perf_counter(), os.times(), 0
    process = project.start("submit", "--offline", "-y")
    watched = psutil.Process(process.pid)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (watched, *watched.children())))
        time.sleep(0.02)
    assert process.returncode == 0, process.communicate()[0]
    return time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4]), peak


def start(spec_file: Path, variables: dict[str, str]) -> tuple[float, int]:
    """Does what the job does with its data up to its first prompts. Returns seconds, and the process's memory."""
    os.environ |= variables
    from tests.support.trainers import team

    from rollcall.spec import JobSpec
    from rollcall_runner.rl.workload import prepare_workload
    from rollcall_runner.tasks.chat.loading import load_tokenizer
    from rollcall_runner.tasks.prompt_order import prompt_order

    spec, ranks = JobSpec.read(spec_file), team()
    load_tokenizer(Path(spec.model))  # its imports take longest, whatever the data
    with tempfile.TemporaryDirectory() as private, contextlib.ExitStack() as cleanup:
        started = time.perf_counter()
        prompt_order(prepare_workload(spec, ranks, Path(private), cleanup).prompts, 0, True).run(0, 8)
        return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(root: Path, rows: int, tokenizer: str) -> str:
    caches = {"HF_HOME": str(root / "hf"), "XDG_CACHE_HOME": str(root / "cache")}
    project = SweepProject(root / "project", environment=caches, scripted=False)
    project.configure(steps=1, rollout={"engine": "embedded"}, max_response_len=4, samples_per_prompt=2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        fresh.submit(write_model, project.root / "model", tokenizer).result()
        write_rows(data := project.root / "data.jsonl", rows)
        seconds, cpu_seconds, peak = submit(project)
        wait_for(lambda: project.states() not in (["pending"], ["running"]), "the job", 1800)
        assert project.states() == ["succeeded"], project.rollcall("status", status=None)
        (spec,) = project.runs.glob("*/spec.json")
        # A compute node has not hashed the file before.
        start_s, start_peak = fresh.submit(start, spec, caches | {"XDG_CACHE_HOME": str(root / "node")}).result()
    kept = sum(file.stat().st_size for file in (root / "hf").rglob("content"))
    return (
        f"{rows:>9,} rows, {data.stat().st_size / 1e6:5.0f} MB: submit {seconds:.0f} s ({cpu_seconds:.0f} s of CPU), "
        f"{peak / 2**20:.0f} MiB; start {start_s:.1f} s, {start_peak / 2**20:.0f} MiB; cache {kept / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 1_000_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as root:
            print(measure(Path(root), rows, args.tokenizer), flush=True)


if __name__ == "__main__":
    main()
