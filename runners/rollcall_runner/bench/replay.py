"""Runs a `replay` job, which is one arm of one repeat. Its engines and router are new, so every cache starts cold."""

from __future__ import annotations

import dataclasses
import json
import logging
import random
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder, write_atomically
from rollcall.spec.claims import claimed
from rollcall.spec.masking import own_masker
from rollcall.spec.serving import RequestRecord
from rollcall.spec.settings import RlSettings
from rollcall_runner.bench.cache_counters import hit_rates, read_counters
from rollcall_runner.bench.replay_client import Reply, Request, completion_body, send_sessions
from rollcall_runner.bench.servers import ROUTER_LOG, SERVED_NAME, start_router, start_servers
from rollcall_runner.bench.sessions import as_sessions, session_prompts
from rollcall_runner.models.files import fetch_model
from rollcall_runner.models.view import model_view
from rollcall_runner.rollout.vllm.installed import installed_release, vllm_python
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.tasks.chat.loading import load_chat
from rollcall_runner.tasks.data.dataset import load_problems
from rollcall_runner.tasks.data.sources import DataSource
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.rewards import final_answer
from rollcall_runner.tasks.rewards.attempt import Attempt
from rollcall_runner.tasks.rewards.scoring import Scorer
from rollcall_runner.tasks.user_code import UserCodeFailed

log = logging.getLogger(__name__)
Body = dict[str, Any]


def run_replay(spec: JobSpec, folder: RunFolder, private: Path) -> dict[str, Any]:
    with Scorer(RlSettings({"reward": spec.replay.reward, "eval": {}}), Path(spec.project_dir)) as scorer:
        return _replay(spec, folder, private, scorer)


def _replay(spec: JobSpec, folder: RunFolder, private: Path, scorer: Scorer) -> dict[str, Any]:
    settings, project = spec.replay, Path(spec.project_dir)
    for stale in (folder.requests, folder.logs / ROUTER_LOG):
        stale.unlink(missing_ok=True)
    max_tokens = settings.max_response_len
    recorded = as_sessions(load_problems(DataSource.of(settings.data.mapping), project), settings)
    model = model_view(fetch_model(spec, installed_release(vllm_python())), private, is_served=True)
    chat = load_chat(model)
    sessions = session_prompts(recorded, model, chat, max_tokens)
    stops = chat.added_stop_ids, chat.stop_text
    bodies = [[completion_body(SERVED_NAME, turn.text, max_tokens, *stops) for turn in turns] for turns in sessions]
    longest = max(len(turn.ids) for turns in sessions for turn in turns) + max_tokens
    order = random.Random(settings.repeat).sample(range(len(sessions)), len(sessions))

    with ExitStack() as cleanup:
        arguments = [_engine_arguments(number, settings.tp, longest) for number in range(settings.engines)]
        engines = start_servers(spec, folder, private, model, arguments, cleanup)
        urls = [engine.url for engine in engines]
        meters = {f"vllm-{number}": f"{url}/metrics" for number, url in enumerate(urls)}
        _warm_up(urls, [turns[-1] for turns in bodies[: settings.conc]])
        if settings.router != "direct":
            router = start_router(spec, folder, engines, cleanup)
            urls, meters["router-0"] = [router.url], router.metrics_url
        requests = [
            [Request(urls[place % len(urls)], f"session-{number}", body) for body in bodies[number]]
            for place, number in enumerate(order)
        ]
        log.info("Replaying %d sessions with %d turns.", len(sessions), sum(map(len, sessions)))
        before, start = read_counters(meters, folder.logs), time.perf_counter()
        replies = send_sessions(requests, settings.conc)
        seconds, counted = time.perf_counter() - start, read_counters(meters, folder.logs) - before

    records = [
        _record(f"session {number}, turn {turn}", settings.repeat, scorer, *exchange)
        for number, sent, answered in zip(order, requests, replies, strict=True)
        for turn, exchange in enumerate(zip(sessions[number], sent, answered, strict=True))
    ]
    rows = own_masker().json([dataclasses.asdict(record) for record in records])
    with claimed(folder):
        write_atomically(folder.requests, "".join(json.dumps(row) + "\n" for row in rows))
    summary, speed = _summary(records), sum(reply.output_tokens for answered in replies for reply in answered) / seconds
    # A lone stop token counts as output, and tokens that end inside a character give no text.
    if not any(reply.output_tokens and (reply.text or reply.truncated) for each in replies for reply in each):
        raise JobError("Every reply was empty: no token was written, so nothing was measured. See the engines' logs.")
    return summary | hit_rates(counted, folder.logs / ROUTER_LOG) | {"output_tokens_per_s": speed}


def _engine_arguments(number: int, tp: int, longest: int) -> list[str]:
    return [
        *("--tensor-parallel-size", str(tp), "--max-model-len", str(longest), "--generation-config", "vllm"),
        *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
        *("--fingerprint-mode", "custom", "--fingerprint-value", f"engine-{number}"),  # its replies then name it
    ]


def _warm_up(urls: Sequence[str], bodies: list[Body]) -> None:
    """Sends each engine a few short requests, since its first batches load and compile kernels."""
    # The salt keeps what these requests cache from the measured ones.
    salted = [{**body, "cache_salt": "warm-up", "max_tokens": min(body["max_tokens"], 8)} for body in bodies]
    requests = [[Request(url, "warm-up", body)] for url in urls for body in salted]
    for (reply,) in send_sessions(requests, len(requests)):
        if reply.error:
            raise JobError(f"An engine failed a request before the replay began: {reply.error}")


def _record(name: str, repeat: int, scorer: Scorer, turn: Prompt, request: Request, reply: Reply) -> RequestRecord:
    if reply.error:
        return RequestRecord(name, repeat, request.sha256, error=reply.error)
    return RequestRecord(
        name,
        repeat,
        request.sha256,
        score=None if turn.problem.answer is None else _score(scorer, turn, reply),
        latency_s=reply.latency_s,
        first_token_s=reply.first_token_s,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        worker=reply.worker,
    )


def _score(scorer: Scorer, turn: Prompt, reply: Reply) -> float:
    scored = final_answer.Reply(reply.text, reply.truncated, turn.text.rstrip().endswith("<think>"))
    (score,) = scorer.score_now([Attempt(turn.problem, scored, turn.text)])
    if isinstance(score, UserCodeFailed):
        log.error("The reward failed.\n%s", score.traceback)
        raise score
    return score.value


def _summary(records: list[RequestRecord]) -> dict[str, Any]:
    answered = [record for record in records if not record.error]
    if not answered:
        raise JobError(f"All {len(records)} requests failed. The first: {records[0].error}")
    scores = [record.score for record in answered if record.score is not None]
    summary: dict[str, Any] = {
        "requests": len(records),
        "failed_requests": len(records) - len(answered),
        "requests_by_engine": dict(sorted(Counter(str(record.worker) for record in answered).items())),
        "latency_p50_s": statistics.median(record.latency_s or 0 for record in answered),
        "ttft_p50_s": statistics.median(record.first_token_s or 0 for record in answered),
    }
    return summary | ({"mean_score": statistics.fmean(scores)} if scores else {})
