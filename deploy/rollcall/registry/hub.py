"""Asks the Hugging Face Hub for revisions and model configs. Import it only when online, since its library is slow."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, TypeVar

import httpx
from huggingface_hub import HfApi, constants, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from rollcall.registry import http
from rollcall.registry.answer import FOUND, MISSING, PRIVATE, UNREACHABLE
from rollcall.registry.resolved import REVISION, HubRepo

T = TypeVar("T")
_Token = Literal[False] | None  # None lets the library find the user's token, and False sends none
_NO_ANSWER = (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError, ImportError)  # the last is a SOCKS proxy's
_BAD_ANSWER = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class HubAnswer:
    status: str  # a private repository is MISSING: the Hub does not admit that it exists
    detail: str = ""  # the revision, or why there is none
    is_restricted: bool = False  # it is private or gated, and this user may read it


def look_up_all(repos: Iterable[HubRepo]) -> dict[HubRepo, HubAnswer]:
    distinct = list(dict.fromkeys(repos))
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(distinct, pool.map(_look_up, distinct), strict=True))


def fetch_config(model: HubRepo, revision: str) -> bytes:
    """Returns a model's config.json, or nothing if the Hub does not give it."""
    try:
        # `hf_hub_download` would leave a snapshot without weights, which would pass for a cached model.
        return _get(hf_hub_url(model.name, "config.json", revision=revision))
    except (*_NO_ANSWER, ValueError):
        return b""


def _look_up(repo: HubRepo) -> HubAnswer:
    api = HfApi()
    ask = api.model_info if repo.kind == "model" else api.dataset_info
    try:
        info = _call(lambda token: ask(repo.name, revision="main", timeout=http.TIMEOUT_SECONDS, token=token))
        if info.gated and not _has_access(repo):
            return HubAnswer(PRIVATE, "it is gated")
        if info.sha and REVISION.fullmatch(info.sha):
            return HubAnswer(FOUND, info.sha, bool(info.private or info.gated))
    except HFValidationError:
        return HubAnswer(MISSING, "the Hub allows no such name")
    except HfHubHTTPError as error:
        # A mirror answers 403 for a name that it lacks. A web page in the Hub's place is a firewall's.
        code, is_page = error.response.status_code, "html" in error.response.headers.get("content-type", "")
        status = UNREACHABLE if is_page else {401: MISSING, 403: PRIVATE, 404: MISSING}.get(code, UNREACHABLE)
        return HubAnswer(status, f"HTTP {code}")
    except _NO_ANSWER as error:
        return HubAnswer(UNREACHABLE, http.cause_of(error))
    except _BAD_ANSWER:
        pass
    return HubAnswer(UNREACHABLE, "its answer names no revision")


def _has_access(repo: HubRepo) -> bool:
    try:
        _get(f"{constants.ENDPOINT}/api/{repo}/auth-check")  # `HfApi.auth_check` has no time-out
    except HfHubHTTPError as error:
        return error.response.status_code not in (401, 403)
    return True


def _get(url: str) -> bytes:
    def get(token: _Token) -> bytes:
        response = get_session().get(url, headers=build_hf_headers(token=token), timeout=http.TIMEOUT_SECONDS)
        hf_raise_for_status(response)
        return response.content

    return _call(get)


def _call(request: Callable[[_Token], T]) -> T:
    """Makes a request, and repeats it after a passing fault, or without a token that the Hub refuses."""
    token: _Token = None
    for delay in http.RETRY_DELAYS:
        try:
            return request(token)
        except HfHubHTTPError as error:
            if error.response.status_code == 401 and "authorization" in error.response.request.headers:
                token = False  # the Hub refuses an expired token even what is public
                continue
            if error.response.status_code < 500 and error.response.status_code != 429:
                raise
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            pass
        time.sleep(delay)
    return request(token)
