"""Asks the Hugging Face Hub for the present revision of a model or data set, and for a model's config."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

from rollcall.registry import http
from rollcall.registry.answer import FOUND, MISSING, PRIVATE, UNREACHABLE
from rollcall.registry.resolved import REVISION, HubRepo, expanded, hf_home


@dataclass(frozen=True)
class HubAnswer:
    status: str  # a private repository is MISSING: the Hub does not admit that it exists
    detail: str = ""  # the revision, or why there is none


def look_up_all(repos: Iterable[HubRepo]) -> dict[HubRepo, HubAnswer]:
    distinct = list(dict.fromkeys(repos))
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(distinct, pool.map(_look_up, distinct), strict=True))


def fetch_config(model: HubRepo, revision: str) -> bytes:
    """Empty where the Hub does not give it."""
    try:
        reply = _get(f"{model.name}/resolve/{revision}/config.json")
    except http.UnreachableError:
        return b""
    return reply.body if reply.status == 200 else b""


def _look_up(repo: HubRepo) -> HubAnswer:
    try:
        reply = _get(f"api/{repo}/revision/main")
        # A mirror answers 403 for a name that it lacks. A web page in the Hub's place is a firewall's.
        if reply.status in (401, 403, 404) and "html" not in reply.headers.get("content-type", ""):
            return HubAnswer(PRIVATE if reply.status == 403 else MISSING, f"HTTP {reply.status}")
        if reply.status != 200:
            return HubAnswer(UNREACHABLE, f"HTTP {reply.status}")
        facts = json.loads(reply.body)
        if facts.get("gated") and _get(f"api/{repo}/auth-check").status in (401, 403):
            return HubAnswer(PRIVATE, "it is gated")
        if REVISION.fullmatch(facts["sha"]):
            return HubAnswer(FOUND, facts["sha"])
    except http.UnreachableError as error:
        return HubAnswer(UNREACHABLE, str(error))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    return HubAnswer(UNREACHABLE, "its answer names no revision")


def _get(path: str) -> http.Reply:
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    own_host = urlsplit(endpoint).hostname

    def ask(headers: dict[str, str]) -> http.Reply:
        return http.request("GET", f"{endpoint}/{path}", headers, lambda to: urlsplit(f"//{to}").hostname == own_host)

    if (token := _token()) and (reply := ask({"Authorization": f"Bearer {token}"})).status != 401:
        return reply
    return ask({})  # the Hub refuses an expired token even what is public


def _token() -> str:
    if os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").lower() in ("1", "true", "yes", "on"):
        return ""
    if token := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        return token.strip()
    try:  # as `hf auth login` leaves it
        return expanded(os.environ.get("HF_TOKEN_PATH") or f"{hf_home()}/token").read_text().strip()
    except OSError:
        return ""
