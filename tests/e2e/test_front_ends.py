"""Two real engines run ahead of the trainer, each behind one of vLLM's front ends.

The CPU build has only Python's. For the other, name the `vllm-rs` of vLLM's own wheel in VLLM_RUST_FRONTEND_PATH.
"""

import asyncio
import dataclasses
import json
import math
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
from tests.e2e.test_training_vllm import ON_GPU, PYTHON, ROLLOUT, sockets, start  # noqa: F401

from rollcall.spec import JobResult
from rollcall_runner.rollout.client import Client
from rollcall_runner.rollout.engine import Request, Sampling
from rollcall_runner.rollout.vllm.dialect import VllmDialect
from rollcall_runner.runtime.server_requests import get_text

pytestmark = [pytest.mark.long, pytest.mark.skipif(ON_GPU or not PYTHON.exists(), reason="needs vLLM's CPU build")]
PAUSE = "/pause?mode=abort&clear_cache=false"
# Only the first engine that asks finds that it can be run.
ONCE = """#!/bin/sh
[ "$2" != --help ] || mkdir "$0.taken" || exit 1
exec {program} "$@"
"""


async def it_serves_what_a_job_asks(socket):
    # The id 270 is past the tokenizer's last, as some of Qwen's are.
    request = Request([40, 270, 42], Sampling(1, 1, 1.0, 1.0, 0, []), 0, "test")
    async with Client("http://vllm", VllmDialect(), socket=socket) as client:
        drawn = await asyncio.gather(*(client.generate(request) for _ in range(1000)))
        chances = {each.ids[0]: math.exp(each.logprobs[0]) for each in drawn}
        retries = client.retries
        print(f"{len(chances)} ids, up to {max(chances)}, have {sum(chances.values()):.2f}; {retries} retries")
        assert len(chances) > 50 and 0.7 < sum(chances.values()) < 1.05
        greedy = dataclasses.replace(request, sampling=Sampling(1, 4, 0.0, 1.0, 0, []))
        free = await client.generate(greedy)
        stopping = dataclasses.replace(greedy.sampling, stop_token_ids=free.ids[:1])
        stopped = await client.generate(dataclasses.replace(greedy, sampling=stopping, logprobs=False))
        assert (stopped.ids, stopped.logprobs, stopped.truncated) == (free.ids[:1], [], False)
        assert "vllm:generation_tokens_total" in get_text("http://vllm/metrics", 10, socket)

        await client.post(PAUSE, {}, {})
        waiting = asyncio.create_task(client.generate(dataclasses.replace(greedy, may_be_cut=True)))
        while not (await asyncio.wait([waiting], timeout=0.2))[0]:
            await client.post(PAUSE, {}, {})
        await client.post("/resume", {}, {})
        return waiting.result().ids, client.retries - retries


def test_a_job_carries_replies_and_gets_none_of_the_models_defaults(tmp_path, monkeypatch, sockets):  # noqa: F811
    if program := os.environ.get("VLLM_RUST_FRONTEND_PATH"):
        (tmp_path / "once").write_text(ONCE.format(program=program))
        (tmp_path / "once").chmod(0o755)
        monkeypatch.setenv("VLLM_RUST_FRONTEND_PATH", str(tmp_path / "once"))
    apart = {"cpu_ranks": 3, "rollout_gpus": 2, "max_staleness": 3, "importance_cap": 2, "lr": 1e-3}
    # A reply ends at one of five tokens, so lengths have a long tail.
    sizes = {"steps": 30, "samples_per_prompt": 8, "max_response_len": 200, "stop_token_ids": [10, 20, 30, 40]}
    folder, runner = start(tmp_path, ROLLOUT, {"vocab_size": 288}, **apart, **sizes)
    try:
        while not (tmp_path / "stalled").exists():
            assert runner.poll() is None, runner.stdout.read()
            time.sleep(0.2)
        family = psutil.Process(runner.pid).children(recursive=True)
        assert sum(process.name() == "vllm-rs" for process in family) == bool(program)
        paths = [re.search(r"'uds': '([^']+)'", log.read_text())[1] for log in folder.logs.glob("vllm*.log")]
        wait_until_idle(folder)
        cuts = [asyncio.run(it_serves_what_a_job_asks(Path(path))) for path in paths]
        for process in family:
            if "EngineCore" in " ".join(process.cmdline()):
                process.kill()
        runner.communicate(timeout=90)
    finally:
        runner.send_signal(signal.SIGTERM)

    assert cuts == [([], 0)] * 2  # a request that is cut before its first token comes back empty, and at once
    rows = folder.read_metrics()
    samples = [json.loads(line) for path in folder.samples.iterdir() for line in path.read_text().splitlines()]
    assert any(len(each.get("written_by", ())) > 1 for each in samples)
    probes, stale = (max(row[f"train/{name}_logprob_abs_diff"] for row in rows) for name in ("probe", "rollout"))
    assert probes < 0.05 < stale
    assert max(row["rollout/staleness"] for row in rows) <= 3 and not any(row["rollout/retries"] for row in rows)
    assert any(str(each.address).endswith("vllm-0.sock") for each in sockets)
    assert re.match(f"(?s)vLLM died.*saved at step {len(rows)},", JobResult.read(folder.result).error)
    _, alive = psutil.wait_procs(family, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def wait_until_idle(folder):
    """Waits until the job has trained on the groups that were scored before the reward stalled."""
    steps = None
    while steps != (steps := len(folder.read_metrics())):
        time.sleep(8)
