"""Keeps what the model has written for prompts that no step has taken yet, so that a resumed job goes on from it.

Steps take the first whole groups, so the replies that are left over at a checkpoint are the long ones. Drawing those
again, and only those, would favour short replies.
"""

from __future__ import annotations

import array
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from rollcall.spec import UserError
from rollcall.spec.shapes import newer_format
from rollcall_runner.rollout.engine import Request

KEY = "transcripts"  # in the stream's state. A checkpoint has them in a file of their own, since they are large
FILE, VERSION = "transcripts.json", 1


class Turn(TypedDict):
    """Holds one reply, as far as it has come. It is replaced and never changed, so a snapshot copies no tokens."""

    request: str  # a hash of the history and the sampling
    ids: list[int]
    logprobs: list[float]
    versions: list[tuple[int, int]]
    ending: Literal["stop", "length"] | None


class _Prompt(TypedDict):
    begun: int  # the step
    sessions: dict[str, list[Turn]]


def name_of(position: int) -> str:
    """Gives what the names of a prompt's sessions begin with."""
    return f"{position:012}"


class Transcripts:
    """Keeps the turns of unfinished conversations.

    A resumed conversation is played from its start, and gets its old replies for as long as its history is equal.
    """

    def __init__(self, saved: Mapping[str, _Prompt]) -> None:
        self._saved, self._prompts = dict(saved), dict[str, _Prompt]()
        self._asked: dict[str, Counter[str]] = {}  # the turns that each session has begun

    def begin(self, position: int, step: int, oldest: int) -> int:
        """Returns the step that began the prompt: the saved one, unless that was before the step `oldest`."""
        name = name_of(position)
        saved = self._saved.pop(name, None)
        begun, sessions = (saved["begun"], saved["sessions"]) if saved and saved["begun"] >= oldest else (step, {})
        self._prompts[name] = {"begun": begun, "sessions": {each: list(its) for each, its in sessions.items()}}
        self._asked[name] = Counter()
        return begun

    def finish(self, positions: Iterable[int]) -> None:
        self._saved.clear()  # what is left there is other engines' work
        for name in map(name_of, positions):
            del self._prompts[name], self._asked[name]

    def next_turn(self, request: Request) -> Turn:
        """Returns what has been written in answer to the request, which is nothing unless the job was resumed."""
        sampling = repr(replace(request.sampling, cache_salt="", samples_per_prompt=0)).encode()
        key = hashlib.sha256(sampling + array.array("q", request.prompt_ids).tobytes()).hexdigest()[:32]
        fresh = Turn(request=key, ids=[], logprobs=[], versions=[], ending=None)
        if (turns := self._turns(request)) is None:
            return fresh
        asked = self._asked[_prompt_of(request)]
        number, asked[request.session] = asked[request.session], asked[request.session] + 1
        if number == len(turns) or turns[number]["request"] != key:
            turns[number:] = [fresh]
        return turns[number]

    def note(self, request: Request, turn: Turn) -> None:
        if turns := self._turns(request):
            turns[-1] = turn

    def snapshot(self) -> dict[str, _Prompt]:
        return {
            name: {"begun": each["begun"], "sessions": {key: list(its) for key, its in each["sessions"].items()}}
            for name, each in self._prompts.items()
        }

    def _turns(self, request: Request) -> list[Turn] | None:
        """Returns the turns of a request's session, or None for a probe, which belongs to no prompt."""
        prompt = self._prompts.get(_prompt_of(request))
        return prompt["sessions"].setdefault(request.session, []) if prompt else None


def _prompt_of(request: Request) -> str:
    return request.session[: len(name_of(0))]


def as_files(snapshots: Iterable[Mapping[str, _Prompt]]) -> dict[str, bytes]:
    prompts = {name: each for snapshot in snapshots for name, each in snapshot.items()}
    return {FILE: msgspec.json.encode({"version": VERSION, "prompts": prompts})} if prompts else {}


def read_transcripts(checkpoint: Path) -> dict[str, Any]:
    """Reads a checkpoint's transcripts, as their part of the stream's state."""
    if not (path := checkpoint / FILE).exists():
        return {}
    if (stored := msgspec.json.decode(path.read_bytes()))["version"] > VERSION:
        raise UserError(newer_format(path))
    return {KEY: stored["prompts"]}
