"""Runs an episode from prompt to reward: a single reply, or a conversation with tools or an environment."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
import time
import traceback
from dataclasses import dataclass

from rollcall.spec import UserError
from rollcall.spec.settings import RlOnFailure
from rollcall_runner.rl.advantages import Comparison
from rollcall_runner.rl.conversation import Ask, Conversation
from rollcall_runner.rollout.engine import Completion, Connection, Request, Sampling
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.data.messages import prefill_of
from rollcall_runner.tasks.environments import Environment, Instance
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.rewards.attempt import Attempt, Peers
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.scoring import NoRewardApplies, Scorer
from rollcall_runner.tasks.tools import Tools
from rollcall_runner.tasks.user_code import UserCodeFailed
from rollcall_runner.training.sample import Sample

log = logging.getLogger(__name__)
_LONG_WAIT_S = 60


@dataclass(frozen=True)
class Task:
    """Says how samples are drawn and scored. Training and evaluation each have one."""

    chat: Chat
    sampling: Sampling
    scorer: Scorer
    on_failure: RlOnFailure
    environment: Environment | None = None
    environment_scores: bool = True  # whether its `reward()`, if it has one, counts
    comparison: Comparison = dataclasses.field(default_factory=Comparison)  # how rewards become advantages
    logprob_samples: int | None = None  # how many of a draw bring the engine's log-probs; None for all
    tools: Tools | None = None


class Exiting(Exception):
    """Carries a cancelled job's SystemExit out of the event loop, which would print it as a traceback."""


class Episodes:
    """Runs this rank's episodes of one draw, or of a pool."""

    def __init__(self, task: Task, connection: Connection, version: int) -> None:
        self._task, self._connection, self._sampling, self.version = task, connection, task.sampling, version
        self._slots = asyncio.Semaphore(task.environment.concurrency if task.environment else 1)
        self._tool_slots = asyncio.Semaphore(task.tools.limits.concurrency if task.tools else 1)
        self.last_reply_at = time.perf_counter()
        self._talking = self._scoring = 0  # the episodes in each stage
        self._has_logged_traceback = False

    async def play(self, prompt: Prompt, session: str, with_logprobs: bool, peers: Peers) -> Sample:
        """Runs one episode and scores it at once, while the engine works on the others."""
        sample = Sample(prompt.ids, prompt.index, prompt.source)
        ask = functools.partial(self._reply, sample, prefill_of(prompt.problem.messages), session, with_logprobs)
        try:
            await self._play(sample, prompt, ask, peers)
        except SystemExit as error:
            raise Exiting(error.code) from None
        return sample

    async def _play(self, sample: Sample, prompt: Prompt, ask: Ask, peers: Peers) -> None:
        reply = Reply("")
        self._talking += 1
        try:
            reply = await self._converse(sample, prompt.problem, ask)
        except UserCodeFailed as error:
            self._note(sample, error)
        self._connection.end_session()
        self._talking -= 1
        if not self._talking:
            asyncio.get_running_loop().call_later(_LONG_WAIT_S, self._tell_of_wait)
        if sample.failure or (sample.reward is not None and not self._task.scorer.adds_to_environment):
            peers.excuse()
            return
        attempt = Attempt(prompt.problem, reply, prompt.text, sample.response_ids, sample.turns, self.version)
        self._scoring += 1
        try:
            value, parts = await self._task.scorer.score(attempt, peers)
            own = {} if sample.reward is None else {"environment": sample.reward}
            sample.reward, sample.reward_parts = sum(own.values(), value), parts | own
        except UserCodeFailed as error:
            self._note(sample, error)
        finally:
            self._scoring -= 1

    def _tell_of_wait(self) -> None:
        if self._scoring and not self._talking:
            wait = "The engine has been idle for %d s, and %d samples still wait for the reward."
            log.warning(f"{wait} Raise `reward-concurrency` to score more at once.", _LONG_WAIT_S, self._scoring)

    async def _reply(self, sample: Sample, prefill: str, session: str, with_logprobs: bool, max_len: int) -> Reply:
        sampling = dataclasses.replace(self._sampling, max_response_len=max_len, stop=self._task.chat.stop_strings)
        history = sample.prompt_ids + sample.response_ids
        starts_in_thinking = self._task.chat.opens_thinking(history, "" if sample.turns else prefill)
        request = Request(history, sampling, self.version, session, logprobs=with_logprobs)
        completion = await self._connection.generate(request)
        self.last_reply_at = time.perf_counter()
        chat = self._task.chat
        if not with_logprobs and completion.logprobs:
            completion = dataclasses.replace(completion, logprobs=[])
        if length := chat.length_of_turn(completion.ids):
            completion = _ended_at(completion, length)
        sample.add_reply(completion, chat.reply_text(completion.ids, completion.truncated), self.version)
        return Reply(sample.text, completion.truncated, starts_in_thinking)

    async def _converse(self, sample: Sample, problem: Problem, ask: Ask) -> Reply:
        task = self._task
        instance = Instance(task.environment, problem, self._slots) if task.environment else None
        limit, prefill = self._sampling.max_response_len, prefill_of(problem.messages)
        conversation = Conversation(sample, task.chat, ask, limit, prefill, task.tools, self._tool_slots, instance)
        if not instance:
            return await conversation.play()
        try:
            reply = await conversation.play()
            sample.reward = await instance.reward() if task.environment_scores and not problem.reward else None
        except UserCodeFailed:
            await asyncio.gather(instance.close(), return_exceptions=True)  # only the first failure is reported
            raise
        await instance.close()
        return reply

    def _note(self, sample: Sample, error: UserCodeFailed) -> None:
        shown = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else error.traceback
        if shown and not self._has_logged_traceback:  # one is enough, where thousands of samples may fail alike
            self._has_logged_traceback = True
            log.error("The %s failed.\n%s", error.part, shown.rstrip())
        if self._task.on_failure == "stop" and not isinstance(error, NoRewardApplies):
            raise UserError(f"{error} To go on without such samples, set `on-failure: skip`.") from error
        sample.reward, sample.failed_part, sample.failure = None, error.part, str(error)


def _ended_at(completion: Completion, length: int) -> Completion:
    surplus = len(completion.ids) - length
    routes = None if completion.routes is None else completion.routes[: len(completion.routes) - surplus]
    ids, logprobs = completion.ids[:length], completion.logprobs[:length]
    return dataclasses.replace(completion, ids=ids, logprobs=logprobs, truncated=False, routes=routes)
