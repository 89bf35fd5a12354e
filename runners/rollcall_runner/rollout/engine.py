"""Defines an engine's interface: token ids in, token ids and log-probs out, and new weights."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch

NamedTensors = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Sampling:
    samples_per_prompt: int
    max_response_len: int
    temperature: float
    top_p: float
    top_k: int
    stop_token_ids: list[int]
    bad_words: list[str] = field(default_factory=list)  # vLLM's HTTP routes take them only as text
    bad_words_token_ids: list[list[int]] = field(default_factory=list)  # the same words, for the other engines
    cache_salt: str = ""
    stop: list[str] = field(default_factory=list)  # an engine may write past these, and its reply is then cut


@dataclass(frozen=True)
class Request:
    """Asks for one completion."""

    prompt_ids: list[int]
    sampling: Sampling
    version: int  # counts weight updates
    session: str  # the same in each turn of a conversation, which a router can then keep on one worker
    prompt_logprobs: bool = False
    logprobs: bool = True  # of the completion; an engine may send them unasked
    may_be_cut: bool = False  # if so, it belongs to no announced session, and its completion may be empty

    @property
    def cache_salt(self) -> str:
        """Returns a salt for this version of the weights, so that no prefix cached under older ones can match."""
        # From 0.30 on, vLLM takes at most 128 characters and no slash or @, so the job's own salt is hashed.
        return f"{hashlib.sha256(self.sampling.cache_salt.encode()).hexdigest()[:16]}-weights-{self.version}"


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, where one came
    logprobs: list[float]  # of each id, under the distribution that it was drawn from; or none, if not asked for
    truncated: bool
    routes: torch.Tensor | None = None  # the experts of each token that went in: [tokens, layers, top k]
    prompt_logprobs: list[float] | None = None  # where asked for: of each prompt id but the first
    # A reply that was carried across syncs has, for each of its pieces, the first id's index and the weights' version.
    versions: list[tuple[int, int]] = field(default_factory=list)


class Connection(Protocol):
    @property
    def retries(self) -> int:
        """Counts the requests that had to be sent again."""

    def begin_sessions(self, count: int, seed: str) -> None:
        """Announces `count` conversations. A reproducible engine samples for them from `seed`."""

    async def generate(self, request: Request) -> Completion: ...

    def end_session(self) -> None:
        """Announces that one conversation will send no more requests."""


class Engine(Protocol):
    ranks: int  # consecutive ranks that share one engine
    drives: bool  # whether this rank sends requests: the first of each engine's, or one for all behind a router
    address: Path | str | None  # the socket or URL of the server that this rank has started, if any

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        """Opens the connection to the engine. A rank that sends requests calls it once."""

    def explaining_failures(self) -> AbstractContextManager[None]:
        """Adds what the server has logged to the error of a request that fails meanwhile."""

    def load_weights(self, weights: NamedTensors) -> None:
        """Loads all weights, under their Hugging Face names. Every rank calls it."""


@runtime_checkable
class Interruptible(Protocol):
    """Describes an engine that can end its replies early. Every rank calls its methods."""

    sleeps: bool  # it leaves the GPUs during training

    def cut_replies(self) -> None:
        """Makes each request return the tokens that it has so far, and starts no new one until `resume`."""

    def resume(self) -> None: ...
