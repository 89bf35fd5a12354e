"""Decides whether vLLM's Rust front end can serve a job. With a small model, the Python one limits the speed."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rollcall.spec.eval_sets import eval_sets
from rollcall.spec.settings import RlSettings
from rollcall_runner.rollout.vllm.installed import vllm_python

SWITCH, _PATH = "VLLM_USE_RUST_FRONTEND", "VLLM_RUST_FRONTEND_PATH"
# Only the Python front end takes these. The Rust one applies a model's sampling defaults, so requests set them all.
PYTHONS_FLAGS = ("--generation-config", "vllm", "--disable-uvicorn-access-log")
_FIND = "import importlib.util as u; print(u.find_spec('vllm').submodule_search_locations[0] + '/vllm-rs')"


def why_not_rust(settings: RlSettings, model: Path, arguments: Sequence[str], has_stop_strings: bool) -> str | None:
    """Names what the job needs of the Python front end, or returns None."""
    needs = {
        f"{SWITCH} is 0": os.environ.get(SWITCH) == "0",
        "a router needs the control routes guarded": settings.rollout.router != "direct",
        "offloading wakes the engine in parts": "--enable-sleep-mode" in arguments,
        "`routing-replay` needs the routed experts": settings.routing_replay,
        "replies end at a string": has_stop_strings,
        "there are `bad-words`": settings.bad_words or any(own.bad_words for own in eval_sets(settings).values()),
        "the model has no tokenizer.json": not (model / "tokenizer.json").exists(),
    }
    if need := next((need for need, holds in needs.items() if holds), None):
        return need
    if (refused := _refused_flags()) is None:
        return "this vLLM has no other"
    flags = (re.split("[=.]", word)[0].replace("_", "-") for word in arguments)
    return next((f"`{flag}` needs it" for flag in flags if flag in refused), None)


def _refused_flags() -> set[str] | None:
    """Returns the flags that the Rust front end's help lists as not implemented, or None if it cannot be run."""
    try:
        program = os.environ.get(_PATH, "")
        program = program if "/" in program else _output([vllm_python(), "-c", _FIND]).strip()
        lacking = _output([program, "serve", "--help"]).partition("not implemented")[2]
    except (OSError, subprocess.CalledProcessError):
        return None
    return {"--api-server-count", *re.findall(r"^ +(?:-\w, )?(--[\w-]+)", lacking, re.MULTILINE)}


def _output(argv: list[str]) -> str:
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout
