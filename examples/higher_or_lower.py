"""An environment for prompts whose answer is a whole number: after a wrong reply, it says which way to go."""

import re


class HigherOrLower:
    def __init__(self, messages: list[dict], answer: str) -> None:
        self.answer = int(answer)
        self.tries = 0
        self.solved = False

    def step(self, reply: str) -> str | None:
        self.tries += 1
        numbers = re.findall(r"-?[0-9]{1,18}", reply)
        if not numbers:
            return "Reply with a number."
        guess = int(numbers[-1])
        self.solved = guess == self.answer
        return None if self.solved else "It is higher." if guess < self.answer else "It is lower."

    def reward(self) -> float:
        return self.solved / self.tries
