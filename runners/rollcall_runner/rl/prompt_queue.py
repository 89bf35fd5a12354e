"""Keeps count of the prompts that have been trained on, so that a resumed job neither skips nor repeats one."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any


class PromptQueue:
    """Hands out positions in the order of prompts. They may be finished in any order."""

    def __init__(self, state: Mapping[str, Any], taken_by_default: int) -> None:
        self.taken: int = state.get("prompts_taken", taken_by_default)
        self._owed = deque[int](state.get("prompts_owed", ()))
        self._next = self.taken + len(self._owed)
        self._begun: set[int] = set()

    def begin(self, count: int) -> list[int]:
        """Gives the next positions, and first those that were unfinished when the job was saved."""
        positions = [self._owed.popleft() for _ in range(min(count, len(self._owed)))]
        first, self._next = self._next, self._next + count - len(positions)
        positions += range(first, self._next)
        self._begun.update(positions)
        return positions

    def finish(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._begun.remove(position)
            self.taken += 1

    def state(self) -> dict[str, Any]:
        """Returns the state that a checkpoint keeps.

        `prompts_owed` lists the unfinished positions that a later one has overtaken.
        """
        owed = sorted([*self._begun, *self._owed])
        while owed and owed[-1] == self.taken + len(owed) - 1:
            owed.pop()
        return {"prompts_taken": self.taken} | ({"prompts_owed": owed} if owed else {})
