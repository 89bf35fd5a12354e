"""Runs a `fixed-seq-len` job: it starts one vLLM server as the row says, and measures it with `vllm bench serve`."""

from __future__ import annotations

import json
import logging
import os
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rollcall.fit.serving_limits import fixed_positions
from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.settings import FixedLengthsSettings
from rollcall_runner.bench.bench_result import RESULT_NAME, record_result, result_folder
from rollcall_runner.bench.program import run_program
from rollcall_runner.bench.script_variables import SPARE_POSITIONS
from rollcall_runner.bench.servers import SERVED_NAME, start_servers
from rollcall_runner.models.files import fetch_draft_model, fetch_model
from rollcall_runner.models.view import model_view
from rollcall_runner.rollout.vllm.installed import installed_release, vllm_python
from rollcall_runner.rollout.vllm.server import vllm_command

log = logging.getLogger(__name__)
_REQUESTS_PER_CONC = 10  # this and the next are InferenceX's
_WARM_UPS_PER_CONC = 2
_CHAT = ("openai-chat", "/v1/chat/completions")


def run_fixed_lengths(spec: JobSpec, folder: RunFolder, private: Path) -> dict[str, Any]:
    model = model_view(fetch_model(spec, installed_release(vllm_python())), private, is_served=True)
    settings, results = spec.fixed_lengths, result_folder(folder)
    longest = settings.isl + settings.osl + SPARE_POSITIONS
    longest = min(longest, fixed_positions(json.loads((model / "config.json").read_bytes())) or longest)
    fetch_draft_model(spec)
    with ExitStack() as cleanup:
        (server,) = start_servers(spec, folder, private, model, [server_arguments(settings, longest)], cleanup)
        argv = [*vllm_command(), "bench", "serve", *client_arguments(settings, model, server.url, results)]
        log.info("Measuring with %s", shlex.join(argv))
        # The client would send the user's OpenAI key along, and ask a site's proxy for this node's loopback.
        environment = os.environ | {"OPENAI_API_KEY": "", "no_proxy": "*"}
        run_program("vllm bench serve", argv, environment, folder.logs / "client.log")
    return record_result(spec, folder)


def server_arguments(settings: FixedLengthsSettings, longest: int) -> list[str]:
    sizes = {
        "data" if settings.dp_attn else "tensor": settings.tp,
        "pipeline": settings.pp,
        "decode-context": settings.dcp_size,
        "prefill-context": settings.pcp_size,
    }
    arguments = [word for kind, size in sizes.items() if size > 1 for word in (f"--{kind}-parallel-size", str(size))]
    if settings.ep > 1:
        arguments.append("--enable-expert-parallel")
    if settings.spec_decoding != "none":
        speculation: dict[str, object] = {
            "method": settings.spec_decoding,
            "num_speculative_tokens": settings.spec_tokens or 1,
        }
        speculation |= {"model": settings.draft_model} if settings.draft_model else {}
        arguments += ["--speculative-config", json.dumps(speculation)]
    # The warm-up sends the first measured prompt, which a cache would then answer.
    return [*arguments, "--max-model-len", str(longest), "--no-enable-prefix-caching"]


def client_arguments(settings: FixedLengthsSettings, model: Path, url: str, results: Path) -> list[str]:
    conc, extra = settings.conc, (settings.server and settings.server.extra_args) or ()
    requests = conc * (settings.requests_per_conc or _REQUESTS_PER_CONC)
    # How much of a speculation is accepted depends on the chat template, which only the chat route applies.
    route = ("openai", "/v1/completions") if settings.spec_decoding == "none" else _CHAT
    return [
        *("--backend", route[0], "--endpoint", route[1], "--dataset-name", "random"),
        *("--random-input-len", str(settings.isl), "--random-output-len", str(settings.osl)),
        *("--base-url", url, "--model", str(model), "--served-model-name", SERVED_NAME),
        *("--num-prompts", str(requests), "--num-warmups", str(_WARM_UPS_PER_CONC * conc)),
        *("--max-concurrency", str(conc), "--temperature", "0", "--ignore-eos", "--disable-tqdm"),
        *("--percentile-metrics", "ttft,tpot,itl,e2el", "--metric-percentiles", "90,99"),
        *("--save-result", "--save-detailed", "--result-dir", str(results), "--result-filename", f"{RESULT_NAME}.json"),
        *(["--trust-remote-code"] if {"--trust-remote-code", "--trust_remote_code"} & set(extra) else []),
    ]
