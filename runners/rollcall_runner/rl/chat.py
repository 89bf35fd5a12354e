"""Text for rewards and environments, and ids for what they add. The model's own ids never go through text and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rollcall_runner.rl.environments import Messages

_MARK = "ROLLCALL_REPLY"


@dataclass(frozen=True)
class Chat:
    tokenizer: Any

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def between_replies(self, last_id: int, messages: Messages) -> list[int]:
        """What closes a reply that ended in `last_id`, holds `messages`, and opens the next reply.

        The template gets a stand-in history, since many rewrite earlier turns, such as by dropping the reasoning.
        """
        if self.tokenizer.chat_template is None:
            return self._ids("".join(f"\n\n{message['content']}" for message in messages) + "\n\n")
        history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}, *messages]
        rendered = self.tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
        _, found, added = rendered.partition(_MARK)
        if not found:
            raise ValueError("it leaves the model's replies out")
        ending = self.tokenizer.decode([last_id])
        if not self.text([last_id]) and added.lstrip(" ").startswith(ending):  # the model closed the reply itself
            added = added.lstrip(" ").removeprefix(ending)
        return self._ids(added)

    def bad_word_ids(self, words: list[str]) -> list[list[int]]:
        """As vLLM has it: each word, and the same after a space where that takes as many ids."""
        runs = []
        for word in words:
            bare, spaced = self._ids(word.lstrip()), self._ids(f" {word.lstrip()}")
            runs += [bare, spaced] if len(spaced) == len(bare) and spaced[0] != bare[0] else [bare]
        return runs

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
