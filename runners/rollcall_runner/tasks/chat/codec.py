"""Encodes prompts and environment turns, and decodes replies for rewards. A reply's ids never go through text."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rollcall_runner.tasks.chat.calls import Call, CallReader, with_calls_as_text
from rollcall_runner.tasks.chat.template import ChatTemplate, TemplateRefuses
from rollcall_runner.tasks.data.messages import Messages


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate | None,
        embedding_rows: int,
        eos_ids: Collection[int],
        stop: Sequence[str] = (),
        call_reader: CallReader | None = None,
    ) -> None:
        """Finds the stop tokens. Without a template, messages are plain text with a blank line between them."""
        self.tokenizer = tokenizer
        self.template = template
        self.embedding_rows, self._stop, self._call_reader = embedding_rows, stop, call_reader
        added = tokenizer.added_tokens_decoder
        self._special = {number for number, token in added.items() if token.special}
        ending = template.end_of_turn if template else ""
        closers = {n: token.content for n, token in added.items() if token.content.strip()}
        closers = {n: token for n, token in closers.items() if ending.lstrip().startswith(token)}
        turn_end = max(closers, key=lambda number: len(closers[number]), default=None)
        self._turn_end = turn_end
        self.added_stop_ids = [] if turn_end is None or turn_end in eos_ids else [turn_end]
        self.stop_ids = sorted({*eos_ids, *self.added_stop_ids})
        # A turn that ends in plain text, such as "\nUser:", has no id at which an engine could stop.
        line = re.search(r"\n?[^\S\n]*\S[^\n]+\S", ending) if turn_end is None else None
        self.stop_text = line[0] if line else None
        self.stop_strings = [*stop, *filter(None, [self.stop_text])]

    def prompt_text(self, messages: Messages) -> str:
        if self.template:
            return self.template.prompt(messages)
        text = "\n\n".join(message["content"] for message in with_calls_as_text(messages))
        return text if text.startswith(self._opening) else self._opening + text

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenises without adding special tokens, since an appended end-of-text would make the model start anew."""
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def fault_of(self, ids: list[int]) -> str | None:
        """Says why the model could not read these ids, or returns None if it can."""
        if not ids:
            return "the prompt has no token. Check its text and the chat template."
        if (highest := max(ids)) < self.embedding_rows:
            return None
        return (
            f"the token `{self.decode([highest])}` has the id {highest}, past the {self.embedding_rows} rows of the "
            "model's embedding. Call resize_token_embeddings(len(tokenizer)) on the model, and save it again."
        )

    def reply_text(self, ids: list[int], truncated: bool) -> str:
        """Decodes a reply without what ends any turn. A `stop` string stays, as do special tags such as `</think>`."""
        has_stop_token = not truncated and (ids[-1] in self._special or ids[-1] in self.stop_ids)
        if has_stop_token and ids[-1] not in self.stop_ids and self._stop:
            has_stop_token = not self._holds(ids, self._stop)
        text = self.decode(ids[:-1] if has_stop_token else ids)
        text = text.partition(self.stop_text)[0] if self.stop_text else text
        return text[: min((text.index(stop) + len(stop) for stop in self._stop if stop in text), default=None)]

    def reply_ids(self, before: list[int], message: dict[str, Any]) -> list[int]:
        """Returns the ids that the model would write for `message` after `before`, up to where a rollout stops."""
        context = self.decode(before[-16:])
        text = self.template.reply(message, context) if self.template else with_calls_as_text([message])[0]["content"]
        ids = self._following(context, text + (self.stop_text or ""))
        is_closed = bool(self.stop_text or (not self.template and ids and ids[-1] in self.stop_ids))
        ids += [] if is_closed else [self._closer(message)]
        early = next((self.decode([each]) for each in ids[:-1] if each in self.stop_ids), None)
        if early := early or (self.stop_text if self.stop_text and self.stop_text in text else None):
            raise TemplateRefuses(f"the reply holds {early!r}, at which a rollout would stop. Remove it.")
        if fault := self.fault_of(ids):
            raise TemplateRefuses(fault)
        return ids

    def _following(self, context: str, text: str) -> list[int]:
        """Tokenises `text` as a continuation, since many tokenizers put a space before what begins a text.

        The prompt's tokens are fixed. Where the last would merge with the text, a line break stands in for them.
        """
        for start in (context, "\n"):
            alone, joined = self.encode([start, start + text])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.encode([text])[0]

    def _closer(self, message: dict[str, Any]) -> int:
        """Returns the token that ends an assistant's message.

        Some models have a separate one for a turn that calls a tool.
        """
        ending = self.template.end_of_call.lstrip() if self.template and message.get("tool_calls") else ""
        own = [each for each in self.stop_ids if ending and ending.startswith(self.decode([each]))]
        for each in (*own, self._turn_end, self.tokenizer.eos_token_id, *self.stop_ids):
            if each is not None:
                return each
        raise TemplateRefuses("the model has no token to end a reply with. Give its tokenizer an `eos_token`.")

    def length_of_turn(self, ids: list[int]) -> int | None:
        """Counts the ids up to the one that completes the first stop string, or returns None if there is none."""
        stops = self.stop_strings
        if not stops or not self._holds(ids, stops):
            return None
        return bisect.bisect_left(range(len(ids)), True, key=lambda length: self._holds(ids[:length], stops))

    def opens_thinking(self, ids: list[int], prefill: str = "") -> bool:
        """Says whether the reply to `ids` starts in thinking. They end with `prefill`, the reply's start."""
        if "think>" in prefill:
            return prefill.rfind("<think>") > prefill.rfind("</think>")
        ending = self.decode(ids[-16 - len(prefill.encode()) :]).removesuffix(prefill)
        return ending.rstrip().endswith("<think>")

    def calls_in(self, reply: str) -> list[Call]:
        """Returns a reply's tool calls, or raises `MalformedCall`."""
        return self._call_reader.calls(reply) if self._call_reader else []

    def between_replies(self, written: list[int], messages: Messages) -> list[int]:
        """Returns the ids that close the reply in `written`, hold `messages`, and open the next reply."""
        if self.template:
            added, last = self.template.after_reply(messages), self.decode(written[-1:])
            if self.stop_text and self.stop_text in self.decode(written[-len(self.stop_text.encode()) :]):
                added = added.partition(self.stop_text)[2]
            elif written[-1] in self.stop_ids and added.lstrip().startswith(last):  # the model closed it itself
                added = added.lstrip().removeprefix(last)
        else:
            added = "".join(f"\n\n{message['content']}" for message in messages) + "\n\n"
        (ids,) = self.encode([added])
        if ids and (fault := self.fault_of(ids)):
            raise TemplateRefuses(fault)
        return ids

    def bad_word_ids(self, words: list[str]) -> list[list[int]]:
        """Tokenises bad words as vLLM does: each word, and the same after a space where that takes as many ids."""
        runs = []
        for word in words:
            bare, spaced = self.encode([word.lstrip(), f" {word.lstrip()}"])
            runs += [bare, spaced] if len(spaced) == len(bare) and spaced[0] != bare[0] else [bare]
        return runs

    @functools.cached_property
    def _opening(self) -> str:
        """Returns the beginning-of-text token, where the tokenizer puts one before plain text."""
        whole, (bare,) = self.tokenizer.encode("a"), self.encode(["a"])
        return self.decode(whole[: whole.index(bare[0])]) if bare else ""

    def _holds(self, ids: list[int], strings: Sequence[str]) -> bool:
        text = self.decode(ids)
        return any(string in text for string in strings)

    def decode(self, ids: list[int]) -> str:
        # Of a list, transformers would check each item's type, which takes longer than the decoding.
        return self.tokenizer.decode(
            np.array(ids, np.int64), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
