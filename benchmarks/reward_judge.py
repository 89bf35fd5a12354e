"""Measures what a judge that takes a second adds to a rollout of 2,048 samples, all of which end at the same moment.

Run `python benchmarks/reward_judge.py`. As in a job, the workers have started before the rollout. The exit status is 1
if a case takes over 1.2 times the ideal, which is the samples divided by `reward-concurrency`.
"""

from __future__ import annotations

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from rollcall.spec.settings import RlSettings
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.attempt import Attempt
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.scoring import Scorer

SAMPLES, TARGET = 2048, 1.2
CASES = (("plain", 64), ("plain", 128), ("awaited", 64), ("awaited", 256), ("awaited", 1024), ("awaited", 2048))
JUDGES = """
import asyncio, time

def plain(completion, answer):
    time.sleep(1)
    return len(completion)

async def awaited(completion, answer):
    await asyncio.sleep(1)
    return len(completion)
"""


async def seconds_to_score(scorer: Scorer, count: int) -> float:
    problem = Problem("data.jsonl:1", [{"role": "user", "content": "?"}], "4")
    attempts = [Attempt(problem, Reply(f"{number:4096}"), ids=range(1024)) for number in range(count)]
    started = time.perf_counter()
    scores = await asyncio.gather(*map(scorer.score, attempts))
    seconds = time.perf_counter() - started
    assert {score.value for score in scores} == {4096}
    return seconds


def main() -> int:
    ratios = []
    print("| judge | `reward-concurrency` | ideal, s | measured, s | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "judges.py").write_text(JUDGES)
        for judge, concurrency in CASES:
            settings = RlSettings({"reward": f"judges:{judge}", "reward-concurrency": concurrency})
            with Scorer(settings, Path(folder)) as scorer:
                scorer.start(steps=1)
                asyncio.run(seconds_to_score(scorer, concurrency))  # this ends once every worker is up
                seconds, ideal = asyncio.run(seconds_to_score(scorer, SAMPLES)), SAMPLES / concurrency
            ratios.append(seconds / ideal)
            print(f"| {judge} | {concurrency:,} | {ideal:g} | {seconds:.2f} | {ratios[-1]:.2f} |", flush=True)
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
