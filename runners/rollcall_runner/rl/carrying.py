"""Carries replies across weight syncs. One that is cut short goes on from its tokens, under the new weights."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace

from rollcall_runner.rl.transcripts import Transcripts
from rollcall_runner.rollout.client import RequestFailed
from rollcall_runner.rollout.engine import Completion, Connection, Request

_MOST_EMPTY = 3
_PIECES = 4  # of the longest reply, for an engine that cannot be interrupted; a sync waits for one


class Carrying:
    """Wraps a connection, and sends requests only between `release` and `hold`.

    Since a reply's history is read again by the new weights, each log-prob is exactly that of its token's version.
    """

    def __init__(
        self,
        connection: Connection,
        has_ended: Callable[[list[int]], object],
        piece_of: int | None,
        transcripts: Transcripts,
        needs_routes: bool,
    ) -> None:
        """Wraps a connection.

        If the engine must be asked for replies in pieces, `piece_of` is the longest reply's length.
        """
        self._connection, self._has_ended = connection, has_ended
        self._transcripts, self._needs_routes = transcripts, needs_routes
        self._longest_piece = math.ceil(piece_of / _PIECES) if piece_of else None
        self._version: int | None = None  # None while requests are held
        self._held: list[tuple[str, asyncio.Future[None]]] = []
        self.under_way, self.last_reply_at = 0, time.perf_counter()

    @property
    def retries(self) -> int:
        return self._connection.retries

    def begin_sessions(self, count: int, seed: str) -> None:
        pass

    def end_session(self) -> None:
        pass

    def hold(self) -> None:
        self._version = None

    def release(self, version: int) -> None:
        """Lets requests go in the order of their sessions' names, so that a full engine serves the oldest first."""
        self._version, held, self._held = version, self._held, []
        for _, turn in sorted(held, key=lambda pair: pair[0]):
            turn.set_result(None)

    async def generate(self, request: Request) -> Completion:
        limit, words = request.sampling.max_response_len, request.sampling.bad_words_token_ids
        turn, routes = self._transcripts.next_turn(request), None
        if turn["ending"] and self._needs_routes:  # they are too large to save, so the engine reads the reply again
            to_its_end = replace(request, sampling=replace(request.sampling, max_response_len=len(turn["ids"])))
            routes = (await self._some_tokens(to_its_end, turn["ids"][:-1]))[1].routes
        while not turn["ending"]:
            version, piece = await self._some_tokens(request, turn["ids"])
            versions, turn, routes = turn["versions"], turn.copy(), piece.routes
            turn["versions"] = versions + [(len(turn["ids"]), version)] * (not versions or versions[-1][1] != version)
            ids, logprobs = turn["ids"] + piece.ids, turn["logprobs"] + piece.logprobs
            # The engine does not see a stop string that lies across two pieces.
            if not piece.truncated or len(ids) == limit or self._has_ended(ids):
                turn["ending"] = "length" if piece.truncated else "stop"
            # Nor does it see such a bad word, so the start of one is drawn again, unless it is the whole piece.
            elif 0 < (begun := _bad_word_begun(ids, words)) < len(piece.ids):
                ids, logprobs = ids[:-begun], logprobs[:-begun]
            turn["ids"], turn["logprobs"] = ids, logprobs
            self._transcripts.note(request, turn)
        return Completion(turn["ids"], turn["logprobs"], turn["ending"] == "length", routes, versions=turn["versions"])

    async def _some_tokens(self, request: Request, written: list[int]) -> tuple[int, Completion]:
        empty = 0  # replies that came back so, though no sync had cut them
        while empty < _MOST_EMPTY:
            version, piece = await self._piece(request, written)
            if piece.ids:
                return version, piece
            empty += self._version is not None
        raise RequestFailed(f"at each of {empty} tries, the engine ended a reply before its first token.")

    async def _piece(self, request: Request, written: list[int]) -> tuple[int, Completion]:
        while (version := self._version) is None:
            self._held.append((request.session, turn := asyncio.get_running_loop().create_future()))
            await turn
        left = request.sampling.max_response_len - len(written)
        longest_word = max(map(len, request.sampling.bad_words_token_ids), default=0)
        length = min(left, max(self._longest_piece or left, longest_word))
        sampling, history = replace(request.sampling, max_response_len=length), request.prompt_ids + written
        self.under_way += 1
        try:
            asked = replace(request, prompt_ids=history, sampling=sampling, version=version, may_be_cut=True)
            return version, await self._connection.generate(asked)
        finally:
            self.under_way -= 1
            self.last_reply_at = time.perf_counter()


def _bad_word_begun(ids: list[int], words: list[list[int]]) -> int:
    """Counts the last ids that are the start of a bad word."""
    return max((n for word in words for n in range(1, len(word)) if ids[-n:] == word[:n]), default=0)
