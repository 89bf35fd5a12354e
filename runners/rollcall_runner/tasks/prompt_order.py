"""Chooses the prompts of each step by the seed alone, so that a resumed run sees those of an unbroken one."""

from __future__ import annotations

import math
import random
from array import array
from collections.abc import Sequence
from fractions import Fraction

from rollcall_runner.tasks.prompts import Prompt, TrainingPrompts

_HALF = Fraction(1, 2)


class PromptOrder:
    """Visits each prompt once in each epoch."""

    def __init__(self, prompts: Sequence[Prompt], seed: int | str, shuffle: bool) -> None:
        self._prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1
        self._order = array("I")

    def run(self, start: int, count: int) -> list[Prompt]:
        return [self.at(position) for position in range(start, start + count)]

    def spares(self, name: str, count: int) -> list[Prompt]:
        """Picks extra prompts independently of the order, so that later steps do not depend on the rewards."""
        chance, numbers = random.Random(f"{self._seed}/{name}"), range(len(self._prompts))
        return [
            self._prompts[n] for n in (chance.sample if len(numbers) >= count else chance.choices)(numbers, k=count)
        ]

    def at(self, position: int) -> Prompt:
        epoch, offset = divmod(position, len(self._prompts))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, array("I", range(len(self._prompts)))
            if self._shuffle:
                random.Random(f"{self._seed}/{epoch}").shuffle(self._order)
        return self._prompts[self._order[offset]]


class MixOrder:
    """Interleaves sources evenly by their weights. Each goes through its own epochs."""

    def __init__(self, sources: Sequence[Sequence[Prompt]], weights: list[float], seed: int, shuffle: bool) -> None:
        self._orders = [PromptOrder(prompts, f"{seed}/source {n}", shuffle) for n, prompts in enumerate(sources)]
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares, self._seed = [weight / sum(exact) for weight in exact], seed

    def run(self, start: int, count: int) -> list[Prompt]:
        """Returns `count` prompts of the mix, from the position `start`.

        A source's prompt number n is due at the time (n + 1/2) / share, and the one that is due first is taken.
        """
        time, shares = max(0, start - len(self._shares)), self._shares
        taken, prompts = [math.ceil(time * share - _HALF) for share in shares], []
        for position in range(sum(taken), start + count):
            source = min(range(len(shares)), key=lambda n: (taken[n] + _HALF) / shares[n])
            if position >= start:
                prompts.append(self._orders[source].at(taken[source]))
            taken[source] += 1
        return prompts

    def spares(self, name: str, count: int) -> list[Prompt]:
        chance = random.Random(f"{self._seed}/{name}")
        picks = chance.choices(range(len(self._orders)), list(map(float, self._shares)), k=count)
        spares = [order.spares(name, picks.count(source)) for source, order in enumerate(self._orders)]
        return [spares[source].pop() for source in picks]


def prompt_order(prompts: Sequence[Prompt], seed: int, shuffle: bool) -> PromptOrder | MixOrder:
    if isinstance(prompts, TrainingPrompts) and len(prompts.parts) > 1:
        return MixOrder(prompts.parts, [part.source.weight for part in prompts.parts], seed, shuffle)
    return PromptOrder(prompts, seed, shuffle)
