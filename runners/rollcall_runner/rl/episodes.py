"""Runs an episode from prompt to reward: a single reply, or a conversation with the user's environment."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rollcall.spec import UserError
from rollcall.spec.settings import RlOnFailure
from rollcall_runner.rollout.engine import Completion, Connection, Request, Sampling
from rollcall_runner.tasks.chat.codec import Chat, TemplateRefuses
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.data.messages import Messages
from rollcall_runner.tasks.environments import Environment, Instance
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.rewards.attempt import Attempt, Peers
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.scoring import Scorer
from rollcall_runner.tasks.user_code import UserCodeFailed
from rollcall_runner.training.sample import Sample

Ask = Callable[[int], Awaitable[Reply]]  # has the model reply, in at most so many tokens


@dataclass(frozen=True)
class Task:
    """Says how samples are drawn and scored. Training and evaluation each have one."""

    chat: Chat
    sampling: Sampling
    scorer: Scorer
    on_failure: RlOnFailure
    environment: Environment | None = None
    environment_scores: bool = True  # whether its `reward()`, if it has one, stands in for `reward`
    standardises: bool = True  # whether advantages are divided by their group's deviation
    logprob_samples: int | None = None  # how many of a draw bring the engine's log-probs; None for all


class Exiting(Exception):
    """Carries a cancelled job's SystemExit out of the event loop, which would print it as a traceback."""


class Episodes:
    """Runs this rank's episodes of one draw."""

    def __init__(self, task: Task, connection: Connection, version: int) -> None:
        self._task, self._connection, self._sampling, self._version = task, connection, task.sampling, version
        self._slots = asyncio.Semaphore(task.environment.concurrency if task.environment else 1)
        self.last_reply_at = time.perf_counter()

    async def play(self, prompt: Prompt, session: str, with_logprobs: bool, peers: Peers) -> Sample:
        """Runs one episode and scores it at once, while the engine works on the others."""
        sample = Sample(prompt.ids, prompt.index)
        try:
            await self._play(sample, prompt, functools.partial(self._reply, sample, session, with_logprobs), peers)
        except SystemExit as error:
            raise Exiting(error.code) from None
        return sample

    async def _play(self, sample: Sample, prompt: Prompt, ask: Ask, peers: Peers) -> None:
        reply = Reply("")
        try:
            if self._task.environment:
                reply = await self._converse(sample, prompt.problem, ask, self._task.environment)
            else:
                reply = await ask(self._sampling.max_response_len)
        except UserCodeFailed as error:
            self._note(sample, error)
        self._connection.end_session()
        if sample.reward is not None or sample.failure:
            peers.excuse()
            return
        attempt = Attempt(prompt.problem, reply, prompt.text, sample.response_ids, sample.turns, self._version)
        try:
            sample.reward, sample.reward_parts = await self._task.scorer.score(attempt, peers)
        except UserCodeFailed as error:
            self._note(sample, error)

    async def _reply(self, sample: Sample, session: str, with_logprobs: bool, max_len: int) -> Reply:
        sampling = dataclasses.replace(self._sampling, max_response_len=max_len)
        history = sample.prompt_ids + sample.response_ids
        request = Request(history, sampling, self._version, session, logprobs=with_logprobs)
        completion = await self._connection.generate(request)
        self.last_reply_at = time.perf_counter()
        chat = self._task.chat
        if not with_logprobs and completion.logprobs:
            completion = dataclasses.replace(completion, logprobs=[])
        if length := chat.length_of_turn(completion.ids):
            completion = _ended_at(completion, length)
        sample.add_reply(completion, chat.reply_text(completion.ids, completion.truncated), self._version)
        return Reply(sample.text, completion.truncated, chat.opens_thinking(history))

    async def _converse(self, sample: Sample, problem: Problem, ask: Ask, environment: Environment) -> Reply:
        """Runs a conversation within `max-response-len` for both sides. The environment gets the last reply too."""
        instance = Instance(environment, problem, self._slots)
        try:
            for turns_left in reversed(range(environment.max_turns)):
                room = self._sampling.max_response_len - len(sample.response_ids)
                reply = await ask(min(room, environment.max_turn_len or room))
                if not (messages := await instance.step(sample.text)) or not turns_left:
                    break
                added = self._ids_of(messages, sample, instance)
                if len(sample.response_ids) + len(added) >= self._sampling.max_response_len:
                    sample.truncated = True
                    break
                sample.add_observation(added, messages)
            sample.reward = await instance.reward() if self._task.environment_scores else None
        except UserCodeFailed:
            await asyncio.gather(instance.close(), return_exceptions=True)  # the first failure is the one to tell
            raise
        await instance.close()
        return reply

    def _ids_of(self, messages: Messages, sample: Sample, instance: Instance) -> list[int]:
        try:
            return self._task.chat.between_replies(sample.response_ids, messages)
        except TemplateRefuses as error:
            cause = f"messages do not fit the model's chat template ({error})"
            raise instance.failure(cause, "Use the roles that it knows.") from error

    def _note(self, sample: Sample, error: UserCodeFailed) -> None:
        if self._task.on_failure == "stop":
            raise UserError(f"{error} To go on without such samples, set `on-failure: skip`.") from error
        sample.reward, sample.failed_part, sample.failure = None, error.part, str(error)


def _ended_at(completion: Completion, length: int) -> Completion:
    surplus = len(completion.ids) - length
    routes = None if completion.routes is None else completion.routes[: len(completion.routes) - surplus]
    ids, logprobs = completion.ids[:length], completion.logprobs[:length]
    return dataclasses.replace(completion, ids=ids, logprobs=logprobs, truncated=False, routes=routes)
