"""Compares a job's way to run vLLM with others, for speed and for the log-prob gap to the trainer.

    python -m benchmarks.engine_options [--model FOLDER] [--only NAME...]

All servers start at once on one GPU, as a job would start each, and are then timed in turns. A round has the same
tokens at each number of samples, so that every KV cache fits. `twin` is a second default: it shows the noise, and
`two-engines` splits a round between it and the default. For vLLM's CPU build, name its Python in ROLLCALL_VLLM_PYTHON.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import shlex
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import torch
from benchmarks.training import workload
from benchmarks.whole_step.random_model import save_random_model

from rollcall.fit.model_shape import ModelShape
from rollcall.spec import UserError
from rollcall.spec.settings import RlSettings
from rollcall_runner.models.files import engine_flags, read_config
from rollcall_runner.rollout.client import Client, few_collections
from rollcall_runner.rollout.engine import Request, Sampling
from rollcall_runner.rollout.vllm import patches
from rollcall_runner.rollout.vllm.dialect import VllmDialect
from rollcall_runner.rollout.vllm.early import engine_variables
from rollcall_runner.rollout.vllm.front_end import PYTHONS_FLAGS
from rollcall_runner.rollout.vllm.installed import installed_release, vllm_python
from rollcall_runner.rollout.vllm.options import engine_arguments, graph_arguments
from rollcall_runner.rollout.vllm.server import VllmServer
from rollcall_runner.rollout.vllm.shortcuts import RUST, SCHEDULER, patched, shortcuts_for
from rollcall_runner.runtime.errors import ChildDied, JobError
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer

ON_GPU = torch.cuda.is_available()
PROMPT_TOKENS, SIBLINGS, COMPARED = 64, 8, 32
WITHOUT = {
    "bf16-head": patches.FP32_HEAD,
    "vllms-sampler": patches.SAMPLER,
    "vllms-attention": patches.DECODE_ATTENTION,
}
CANDIDATES = ("default", "twin", "vllms-scheduler", "vllms-graphs", *WITHOUT)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="Qwen3-0.6B", help=f"a folder, or the size of {', '.join(workload.MODELS)}")
    parser.add_argument("--only", nargs="+", choices=CANDIDATES, default=CANDIDATES, help="beside the default")
    parser.add_argument("--flags", action="append", default=[], help="a further candidate: --flags='--block-size 32'")
    parser.add_argument("--samples", nargs="+", type=int, default=[256, 768], help="under way at once")
    parser.add_argument("--tokens", type=int, default=65_536, help="in a round")
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the logs and compile caches there")
    return parser.parse_args()


def _server(name: str, args: argparse.Namespace, model: Path, kept: Path, private: Path) -> VllmServer:
    shape, release = ModelShape.of(read_config(model / "config.json")), installed_release(vllm_python())
    longest = args.tokens // min(args.samples)
    held = args.tokens + max(args.samples) * (16 + PROMPT_TOKENS // SIBLINGS)  # a reply's last block is half empty
    cache_bytes = held * 4 * shape.attention_blocks * shape.kv_heads * shape.head_size
    extra = ["--kv-cache-memory-bytes", str(cache_bytes)] * ON_GPU
    extra += shlex.split(name) if name in args.flags else []
    rollout = {"gpu-memory-utilization": 0.05, "enforce-eager": not ON_GPU, "extra-args": extra}
    settings = RlSettings({"max-prompt-len": PROMPT_TOKENS, "max-response-len": longest, "rollout": rollout})
    flags = [*engine_flags(model), *release.flags, *engine_arguments(settings, torch.bfloat16, 0, sleeps=False)]
    shortcuts = shortcuts_for(release, settings, model, flags, ON_GPU, has_stop_strings=False)
    if name == "vllms-scheduler":
        shortcuts.remove(SCHEDULER)
    own = patched(*(each for each in patches.ALWAYS if each != WITHOUT.get(name)))
    shortcuts = [own if patches.VARIABLE in each.variables else each for each in shortcuts]
    flags += graph_arguments(settings) * (name != "vllms-graphs")
    short = name if name in CANDIDATES else f"flags-{args.flags.index(name)}"
    variables = engine_variables() | {"VLLM_CACHE_ROOT": str(kept / short)}
    flags = flags if RUST in shortcuts else [*PYTHONS_FLAGS, *flags]
    given = model, flags, range(ON_GPU), private, kept / f"{short}.log"
    return VllmServer(*given, socket_path=private / f"{short}.sock", variables=variables, shortcuts=shortcuts)


async def _round(servers: list[VllmServer], requests: list[Request]) -> tuple[float, list[Sample]]:
    """Returns the tokens a second, and the samples. A prompt's samples go to one server."""
    async with AsyncExitStack() as cleanup:
        clients = [Client(each.url, VllmDialect(), socket=each.socket, check=each.process.check) for each in servers]
        for client in clients:
            await cleanup.enter_async_context(client)
        started = time.perf_counter()
        replies = await asyncio.gather(
            *(clients[number // SIBLINGS % len(clients)].generate(each) for number, each in enumerate(requests))
        )
        rate = sum(len(reply.ids) for reply in replies) / (time.perf_counter() - started)
    pairs = zip(requests, replies, strict=True)
    return rate, [Sample.of_reply(request.prompt_ids, reply.ids, reply.logprobs, 0) for request, reply in pairs]


def _requests(args: argparse.Namespace, count: int, version: int, with_logprobs: bool) -> list[Request]:
    sampling = Sampling(SIBLINGS, args.tokens // count, args.temperature, 1.0, 0, [])
    prompts = (random.Random(number // SIBLINGS).choices(range(20, 250), k=PROMPT_TOKENS) for number in range(count))
    return [Request(ids, sampling, version, str(n), logprobs=with_logprobs) for n, ids in enumerate(prompts)]


def _time(args: argparse.Namespace, servers: dict[str, VllmServer]) -> dict[str, list[Sample]]:
    """Prints each candidate's speed, and returns some samples of each server."""
    candidates = {name: [server] for name, server in servers.items()} | {"no-logprobs": [servers["default"]]}
    candidates |= {"two-engines": [servers["default"], servers["twin"]]} if "twin" in servers else {}
    samples, versions = {}, iter(range(sys.maxsize))  # a new one for each round, so that no prefix is cached
    for count in args.samples:
        rates = defaultdict(list)
        for name in list(candidates) * (1 + args.rounds):
            requests = _requests(args, count, next(versions), with_logprobs=name != "no-logprobs")
            with few_collections():
                rate, made = asyncio.run(_round(candidates[name], requests))
            rates[name].append(rate)
            samples[name] = made[:: max(1, count // COMPARED)]
        for name, (_, *timed) in rates.items():
            median = statistics.median(timed)
            row = {"candidate": name, "samples": count, "tokens_per_s": round(median), "each": list(map(round, timed))}
            print(json.dumps(row | {"to_default": round(median / statistics.median(rates["default"][1:]), 3)}))
    return {name: samples[name] for name in servers}


def compare(args: argparse.Namespace, kept: Path, private: Path) -> None:
    model = Path(args.model).resolve()
    if args.model in workload.MODELS and not ((model := kept / args.model) / "config.json").exists():
        save_random_model(args.model, model)
    print(json.dumps(vars(args) | {"device": torch.cuda.get_device_name() if ON_GPU else "cpu"}, default=str))
    with ExitStack() as cleanup:
        names = dict.fromkeys(["default", *args.only, *args.flags])
        servers = {name: _server(name, args, model, kept, private) for name in names}
        for server in servers.values():
            server.begin(cleanup)
        for name in list(servers):
            try:
                servers[name].wait_until_ready()
            except ChildDied as error:
                if name == "default":
                    raise
                print(json.dumps({"candidate": name, "error": str(error)}))
                del servers[name]
        samples = _time(args, servers)
    settings = RlSettings({"global-batch-size": COMPARED, "temperature": args.temperature})
    trainer = Trainer(Team(torch.device("cuda", 0) if ON_GPU else torch.device("cpu")), model, torch.bfloat16, settings)
    for name, its in samples.items():
        gaps = trainer.logprobs(its) - torch.tensor([value for sample in its for value in sample.logprobs])
        print(json.dumps({"candidate": name, "logprob_gap": round(float(gaps.abs().mean()), 5), "tokens": len(gaps)}))


if __name__ == "__main__":
    arguments = _arguments()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        try:
            compare(arguments, folder, Path(scratch))
        except (ChildDied, JobError, UserError) as error:
            sys.exit(str(error))
