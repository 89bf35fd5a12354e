"""Plays one sample's turns. Tools answer the replies that call them, and the environment answers the others."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rollcall_runner.tasks.chat.calls import Call, MalformedCall
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.template import TemplateRefuses
from rollcall_runner.tasks.data.messages import Messages, as_tool_call
from rollcall_runner.tasks.environments import Instance
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.tools import Result, Tools
from rollcall_runner.tasks.user_code import UserCodeFailed
from rollcall_runner.training.sample import Sample, ToolUse

Ask = Callable[[int], Awaitable[Reply]]  # has the model reply, in at most so many tokens


@dataclass
class Conversation:
    sample: Sample
    chat: Chat
    ask: Ask
    max_len: int  # of both sides together
    prefill: str  # the start of the first reply, which the prompt holds
    tools: Tools | None
    tool_slots: asyncio.Semaphore
    instance: Instance | None
    _rounds: int = 0

    async def play(self) -> Reply:
        """Plays the conversation and returns its last reply, which the environment gets too."""
        self.sample.tool_use = ToolUse() if self.tools else None
        if not (instance := self.instance):
            return await self._turn(self.max_len)
        environment = instance.environment
        for turns_left in reversed(range(environment.max_turns)):
            reply = await self._turn(environment.max_turn_len or self.max_len)
            if not (messages := await instance.step(reply.text)) or not turns_left:
                break
            try:
                if not self._add(messages):
                    break
            except TemplateRefuses as error:
                cause = f"messages do not fit the model's chat template ({error})"
                raise instance.failure(cause, "Use the roles that it knows.") from error
        return reply

    async def _turn(self, max_reply_len: int) -> Reply:
        """Has the model reply until it calls no tool. A reply whose call is left unanswered counts as truncated."""
        while True:
            reply = await self.ask(min(max_reply_len, self.max_len - len(self.sample.response_ids)))
            if not self.tools or reply.truncated:
                return reply
            try:
                if not (calls := self._calls_in(reply)):
                    return reply
                refusal = []
            except MalformedCall as error:
                calls, refusal = [], [Result.of_error(str(error))]
            self._rounds += 1
            if self._rounds > self.tools.limits.max_rounds or not await self._answer(self.tools, calls, refusal):
                self.sample.truncated = True
                return dataclasses.replace(reply, truncated=True)

    def _calls_in(self, reply: Reply) -> list[Call]:
        """Returns a reply's tool calls, without those inside its thinking."""
        if len(self.sample.turns) == 1:
            reply = dataclasses.replace(reply, text=self.prefill + reply.text)
        return self.chat.calls_in(reply.after_thinking or "")

    async def _answer(self, tools: Tools, calls: list[Call], refusal: list[Result]) -> bool:
        sample, before = self.sample, self.sample.tool_use or ToolUse()
        results = refusal or await asyncio.gather(*(tools.run(call, self.tool_slots) for call in calls))
        ids = [f"call{before.calls + number:05}" for number in range(len(results))]  # Mistral wants 9 characters
        sample.tool_use = ToolUse(before.calls + len(results), before.errors + sum(each.is_error for each in results))
        messages = [
            {"role": "tool", "tool_call_id": id_, "content": r.text} for id_, r in zip(ids, results, strict=True)
        ]
        for call, message in zip(calls, messages, strict=False):
            message["name"] = call.name
            made = as_tool_call(call.name, call.arguments) | {"id": message["tool_call_id"]}
            sample.turns[-1].setdefault("tool_calls", []).append(made)
        try:
            return self._add(messages)
        except TemplateRefuses as error:
            raise UserCodeFailed("environment", f"a tool's result does not fit the model: {error}") from error

    def _add(self, messages: Messages) -> bool:
        """Adds messages to the history, unless they would leave no room for a reply."""
        added = self.chat.between_replies(self.sample.response_ids, messages)
        if len(self.sample.response_ids) + len(added) >= self.max_len:
            self.sample.truncated = True
            return False
        self.sample.add_observation(added, messages)
        return True


def tool_metrics(samples: list[Sample]) -> dict[str, float]:
    """Returns the mean number of tool calls and their share of errors, or nothing for a job without tools."""
    if not (counted := [sample.tool_use for sample in samples if sample.tool_use]):
        return {}
    calls, errors = sum(each.calls for each in counted), sum(each.errors for each in counted)
    return {"rollout/tool_calls_mean": calls / len(counted), "rollout/tool_error_share": errors / max(calls, 1)}
