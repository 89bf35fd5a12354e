"""Stands in for `python -m vllm.entrypoints.cli.main serve` in a replay: it adds, streams, and remembers prefixes.

A question that holds `refuse`, `cut`, `mute` or `crash` gets an HTTP 400, half a reply, an empty one, or the end of
the process.
"""

import argparse
import json
import os
import re
import sys
from collections import Counter, defaultdict

from aiohttp import web


def install(folder):
    """A program to put in ROLLCALL_VLLM_PYTHON."""
    program = folder / "replay-engine"
    version = """case $2 in *.installed) exec echo '["0.26.0", []]';; esac"""
    program.write_text(f'#!/bin/sh\n{version}\nexec "{sys.executable}" "{__file__}" "$@"\n')
    program.chmod(0o755)
    return str(program)


class Engine:
    def __init__(self, name):
        self.name, self.seen, self.counters = name, defaultdict(list), Counter(hits=0, queries=0)

    async def complete(self, request):
        body = await request.json()
        prompt, salt = body["prompt"], body.get("cache_salt")
        question = "" if salt else prompt.rpartition("<user>")[2]
        if "crash" in question:
            os._exit(3)
        if "refuse" in question:
            return web.Response(status=400, text="refused")
        cached = max((len(earlier) for earlier in self.seen[salt] if prompt.startswith(earlier)), default=0)
        self.seen[salt].append(prompt)
        self.counters.update(hits=cached, queries=len(prompt))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 0 if "mute" in question else 2}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        events = [
            {"choices": [{"text": str(sum(map(int, re.findall(r"\d+", question)))), "finish_reason": None}]},
            {"choices": [{"text": " ", "finish_reason": "stop"}]},
            {"choices": [], "usage": usage, "system_fingerprint": self.name},
        ]
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events[: 1 if "cut" in question else None])
        return web.Response(text=f"{text}data: [DONE]\n\n", content_type="text/event-stream")

    async def metrics(self, request):
        counters = {f"vllm:prefix_cache_{name}_total": count for name, count in self.counters.items()}
        return web.Response(text="".join(f"# TYPE {name} counter\n{name} {n}\n" for name, n in counters.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--host", "--port", "--fingerprint-value"):
        parser.add_argument(flag, required=True)
    options, _ = parser.parse_known_args()
    engine, app = Engine(options.fingerprint_value), web.Application()
    app.router.add_post("/v1/completions", engine.complete)
    app.router.add_get("/metrics", engine.metrics)
    app.router.add_get("/health", engine.metrics)
    web.run_app(app, host=options.host, port=int(options.port), shutdown_timeout=0)
