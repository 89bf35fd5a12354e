"""Measures the CPU time per token of vLLM's HTTP server, with log-probs for all samples and for an eighth of them.

    python -m benchmarks.server_cost [VLLM_FLAG...]

That server is one Python process, so this bounds an engine's speed however fast its GPU is. The model is tiny, and
vLLM's CPU build will do: name its Python in ROLLCALL_VLLM_PYTHON.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from tests.support.models import tiny_model

from rollcall.spec import UserError
from rollcall_runner.rollout.client import Client
from rollcall_runner.rollout.engine import Request, Sampling
from rollcall_runner.rollout.vllm.dialect import VllmDialect
from rollcall_runner.rollout.vllm.server import VllmServer
from rollcall_runner.runtime.errors import ChildDied, JobError

SAMPLES, TOKENS, ROUNDS = 256, 128, 3
FLAGS = f"--max-model-len 256 --max-num-seqs {SAMPLES} --gpu-memory-utilization 0.1 --enforce-eager --dtype float32"


async def cost(server: VllmServer, length: int, every: int) -> tuple[float, int]:
    """Returns the server's CPU seconds and the number of tokens that it generated."""
    (process,), sampling = psutil.Process().children(), Sampling(1, length, 1.0, 1.0, 0, [])
    before = sum(process.cpu_times()[:2])
    async with Client(server.url, VllmDialect(), socket=server.socket) as client:
        requests = [Request([5] * 20, sampling, 0, str(n), logprobs=n % every == 0) for n in range(SAMPLES)]
        completions = await asyncio.gather(*map(client.generate, requests))
    return sum(process.cpu_times()[:2]) - before, sum(len(each.ids) for each in completions)


def microseconds_a_token(server: VllmServer, every: int) -> float:
    """Returns the server's CPU time per token, less the cost of one-token requests."""
    (short_s, few), (long_s, many) = (asyncio.run(cost(server, length, every)) for length in (1, TOKENS))
    return 1e6 * (long_s - short_s) / (many - few)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    own_flags = parser.parse_known_args()[1]
    with tempfile.TemporaryDirectory() as scratch:
        folder, gpus = Path(scratch), range(torch.cuda.is_available())
        model = tiny_model(folder / "model", num_hidden_layers=1, vocab_size=2048)
        flags = [*FLAGS.split(), "--disable-uvicorn-access-log", *own_flags]
        with VllmServer(model, flags, gpus, folder, folder / "log", socket_path=folder / "socket") as server:
            asyncio.run(cost(server, 4, 1))
            rounds = [[microseconds_a_token(server, every) for every in (1, 8)] for _ in range(ROUNDS)]
    for name, figures in zip(("all samples", "an eighth"), zip(*rounds, strict=True), strict=True):
        print(f"log-probs of {name}: {statistics.median(figures):.0f} µs a token")


if __name__ == "__main__":
    try:
        main()
    except (ChildDied, JobError, UserError) as error:
        sys.exit(str(error))
