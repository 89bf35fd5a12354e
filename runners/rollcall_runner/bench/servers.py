"""Starts a benchmark's vLLM servers and its router, and shows them to Prometheus."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.settings import ServingServer
from rollcall_runner.bench.cache_counters import LOG_MATCHES, THRESHOLD
from rollcall_runner.rollout.router import Router
from rollcall_runner.rollout.vllm.server import VllmServer
from rollcall_runner.telemetry.prometheus import EngineCollector, RouterCollector, exported

SERVED_NAME = "model"
ROUTER_LOG = "router.log"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}  # a quantised checkpoint states its own
_GPU_SHARE = 0.9
_HOST_SHARE = 0.1


def start_servers(
    spec: JobSpec, folder: RunFolder, private: Path, model: Path, arguments: Sequence[list[str]], cleanup: ExitStack
) -> list[VllmServer]:
    """Starts a server for each list of `arguments`, and returns when all are ready."""
    options, gpus = ServingServer(spec.setting("server") or {}), gpus_of_servers(spec, len(arguments))
    sharing = gpus.count(gpus[0])
    share = options.gpu_memory_utilization or (round(_GPU_SHARE / sharing, 3) if spec.gpus else _HOST_SHARE)
    common = [
        *("--served-model-name", SERVED_NAME, "--dtype", _DTYPES.get(spec.precision, "auto")),
        *("--gpu-memory-utilization", str(share), "--disable-uvicorn-access-log"),
        *("--worker-extension-cls", "rollcall_runner.rollout.vllm.private.PrivateWorker"),
        *(["--enforce-eager"] if options.enforce_eager else []),
        *(options.extra_args or ()),
    ]
    if not spec.gpus:  # else each server's threads spin on all of the cores
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // len(arguments))))
    servers = [
        VllmServer(model, [*own, *common], gpus[number], private, folder.logs / f"vllm-{number}.log")
        for number, own in enumerate(arguments)
    ]
    # vLLM sizes its cache by the memory that is free while it starts, so on one GPU each would count the other's.
    is_sized = any(word.replace("_", "-").startswith("--kv-cache-memory-bytes") for word in common)
    if sharing == 1 or is_sized or not spec.gpus:
        for server, following in itertools.pairwise(servers):
            server.meanwhile = functools.partial(cleanup.enter_context, following)
        cleanup.enter_context(servers[0])
    else:
        for server in servers:
            cleanup.enter_context(server)
    for number, server in enumerate(servers):
        cleanup.enter_context(exported(EngineCollector(server.url), spec, folder, "engine", number))
    return servers


def gpus_of_servers(spec: JobSpec, count: int) -> list[range]:
    each = spec.replay.tp if spec.scenario == "replay" else spec.gpus
    firsts = [number * each % spec.gpus if spec.gpus else None for number in range(count)]
    return [range(0) if first is None else range(first, first + each) for first in firsts]


def start_router(spec: JobSpec, folder: RunFolder, servers: Sequence[VllmServer], cleanup: ExitStack) -> Router:
    urls, policy = [server.url for server in servers], spec.replay.router
    arguments = ["--cache-threshold", str(THRESHOLD), "--disable-retries"]  # the direct arm has none either
    router = Router(urls, policy, folder.logs / ROUTER_LOG, extra_args=arguments)
    os.environ.update(LOG_MATCHES)  # for the router to inherit
    cleanup.enter_context(router)
    collector = RouterCollector(router.metrics_url.removesuffix("/metrics"))
    cleanup.enter_context(exported(collector, spec, folder, "router", 0))
    return router
