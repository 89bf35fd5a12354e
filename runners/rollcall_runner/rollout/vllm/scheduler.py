"""Runs inside vLLM 0.26, as its `--scheduler-cls`: the same replies, for less Python at each token.

With a small model the scheduler's one core limits the engine. Most tokens neither end a reply nor begin or fill a block
of the KV cache, so they need only be appended. They reach the front end with the next token that vLLM handles itself.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import RequestStatus

_WAVE = 1 / 8  # of a full engine's places must be free before it admits more


def create(vllm_config: Any, kv_cache_config: Any, **given: Any) -> Any:
    """Gives vLLM's own scheduler where any token may need more, as with a window, a recurrent state or a draft."""
    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    is_full = [type(group.kv_cache_spec) for group in kv_cache_config.kv_cache_groups] == [FullAttentionSpec]
    extras = vllm_config.speculative_config, vllm_config.kv_transfer_config, vllm_config.cache_config.prefix_match_unit
    has_one_stage = vllm_config.parallel_config.pipeline_parallel_size == 1
    if is_full and has_one_stage and not any(extras) and not vllm_config.model_config.enable_return_routed_experts:
        kind = type("Lean", (_Lean, kind), {})
    return kind(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **given)


class _Reply:
    """Holds a request's tokens that are not yet sent."""

    __slots__ = ("held", "longest", "request", "stops")

    def __init__(self, request: Any, max_model_len: int) -> None:
        self.request, sampling = request, request.sampling_params
        self.stops = {sampling.eos_token_id, *(sampling.stop_token_ids or ())}
        self.longest = min(request.num_prompt_tokens + request.max_tokens, max_model_len)
        self.held: list[tuple[int, float, int]] = []  # each token with its log-prob and rank

    def release(self) -> list[EngineCoreOutput]:
        if not self.held:
            return []
        (ids, values, ranks), self.held = zip(*self.held, strict=True), []
        output = EngineCoreOutput(self.request.request_id, list(ids))
        if self.request.sampling_params.num_logprobs is not None:
            columns = np.array(ids, np.int32)[:, None], np.array(values, np.float32)[:, None]
            output.new_logprobs = LogprobsLists(*columns, np.array(ranks, np.int64))
        return [output]


class _Lean(Scheduler):
    running: list[Any]
    max_num_running_reqs: int

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self._replies: dict[str, _Reply] = {}
        self._cut: list[_Reply] = []
        self._allocate, self.kv_cache_manager.allocate_slots = self.kv_cache_manager.allocate_slots, self._slots
        # If a full batch fills the largest CUDA graph, a step that also reads a prompt has none, and takes far longer.
        places, graph = self.max_num_running_reqs, self.vllm_config.compilation_config.max_cudagraph_capture_size
        self._wave = math.ceil(_WAVE * places) if graph and graph <= places else 1

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        sampling = request.sampling_params
        looks_at_each = sampling.stop or sampling.repetition_detection or request.use_structured_output
        if not (looks_at_each or sampling.num_logprobs or request.resumable):
            self._replies[request.request_id] = _Reply(request, self.max_model_len)

    def schedule(self, *given: Any) -> Any:
        """Unless it admits some, has vLLM plan only for the requests that may need a block or be at their end."""
        running, waiting = self.running, len(self.waiting) + len(self.skipped_waiting)
        if waiting and self.max_num_running_reqs - len(running) >= min(waiting, self._wave):
            return super().schedule(*given)
        if not (split := self._plain_and_others()):
            return self._plan_for(running, *given)
        plain, others = split
        plan = self._plan_for(others, *given)
        counts = {request.request_id: 1 for request in running}  # in vLLM's order, which is that of the batch
        for request in others:
            if request.request_id not in plan.num_scheduled_tokens:
                del counts[request.request_id]
        plan.num_scheduled_tokens, plan.total_num_scheduled_tokens = counts, len(counts)
        self.running, known, ahead = running, plan.scheduled_cached_reqs, int(self.scheduler_config.async_scheduling)
        for request in plain:
            known.req_ids.append(request.request_id)
            known.num_computed_tokens.append(request.num_computed_tokens)
            known.num_output_tokens.append(len(request._output_token_ids) + request.num_output_placeholders)
            request.num_computed_tokens += 1
            request.num_in_flight_tokens += 1
            request.num_output_placeholders += ahead
        known.new_block_ids += [None] * len(plain)
        return plan

    def update_from_output(self, scheduled: Any, sampled: Any) -> dict[int, EngineCoreOutputs]:
        rest = dataclasses.replace(scheduled, num_scheduled_tokens=self._append_plain_tokens(scheduled, sampled))
        by_front_end: dict[int, EngineCoreOutputs] = super().update_from_output(rest, sampled)
        for message in by_front_end.values():
            message.outputs = [each for output in message.outputs for each in (*self._held_before(output), output)]
        while self._cut:
            name = (reply := self._cut.pop()).request.request_id
            message = by_front_end.setdefault(reply.request.client_index, EngineCoreOutputs())
            message.outputs += [*reply.release(), EngineCoreOutput(name, [], finish_reason=FinishReason.ABORT)]
            message.finished_requests = {*(message.finished_requests or ()), name}
        return by_front_end

    def finish_requests(self, request_ids: Any, status: RequestStatus) -> list[Any]:
        """Returns those whose end the caller must report. A pause's held tokens go with the step that follows it.

        To drop them would favour short replies, since a reply that ended among them has been sent.
        """
        unreported = []
        for request in super().finish_requests(request_ids, status):
            if (reply := self._replies.pop(request.request_id, None)) and reply.held and request_ids is None:
                self._cut.append(reply)
            else:
                unreported.append(request)
        return unreported

    def _plan_for(self, requests: list[Any], *given: Any) -> Any:
        """Makes the engine look full with these requests, so that vLLM admits no other."""
        most, self.max_num_running_reqs, self.running = self.max_num_running_reqs, len(requests), requests
        plan, self.max_num_running_reqs = super().schedule(*given), most
        return plan

    def _plain_and_others(self) -> tuple[list[Any], list[Any]] | None:
        """Splits the running requests if they do not compete: each wants one token, and none lacks a block."""
        room = min(self.kv_cache_manager.block_pool.get_num_free_blocks(), self.max_num_scheduled_tokens)
        if not (self.pause_state == PauseState.UNPAUSED and self.use_v2_model_runner and len(self.running) <= room):
            return None
        plain, others, replies, size = [], [], self._replies, self.block_size
        for request in self.running:
            computed, reply = request.num_computed_tokens, replies.get(request.request_id)
            if request.is_prefill_chunk or len(request._all_token_ids) + request.num_output_placeholders > computed + 1:
                return None
            if reply and 0 < computed % size < size - 1 and computed + 2 < reply.longest:
                plain.append(request)
            else:
                others.append(request)
        return plain, others

    def _slots(self, request: Any, count: int, *more: Any, num_lookahead_tokens: int = 0, **options: Any) -> Any:
        # Only a block's first token needs a new one, and only at its two ends can a full one be left to cache.
        if count == 1 and not options and 0 < request.num_computed_tokens % self.block_size < self.block_size - 1:
            return self.kv_cache_manager.empty_kv_cache_blocks
        return self._allocate(request, count, *more, num_lookahead_tokens=num_lookahead_tokens, **options)

    def _append_plain_tokens(self, scheduled: Any, sampled: Any) -> dict[str, int]:
        """Returns the requests that vLLM must still update, with their numbers of scheduled tokens."""
        rest, replies, places, tokens = {}, self._replies, sampled.req_id_to_index, sampled.sampled_token_ids
        values = sampled.logprobs.logprobs[:, 0].tolist() if sampled.logprobs else None
        ranks = sampled.logprobs.sampled_token_ranks.tolist() if sampled.logprobs else ()
        size, running, ahead = self.block_size, RequestStatus.RUNNING, int(self.scheduler_config.async_scheduling)
        for name, count in scheduled.num_scheduled_tokens.items():
            if count == 1 and (reply := replies.get(name)) and tokens and (new := tokens[place := places[name]]):
                request, token = reply.request, new[0]
                length = len(request._all_token_ids) + 1
                is_plain = length % size > 1 and length < reply.longest and token not in reply.stops
                is_under_way = request.status == running and request._output_token_ids
                if is_plain and is_under_way and not request.async_tokens_to_discard:
                    request._output_token_ids.append(token)
                    request._all_token_ids.append(token)
                    request.num_in_flight_tokens -= 1
                    request.num_output_placeholders -= ahead
                    reply.held.append((token, values[place], ranks[place]) if values else (token, 0.0, 0))
                    continue
            rest[name] = count
        return rest

    def _held_before(self, output: EngineCoreOutput) -> list[EngineCoreOutput]:
        find = self._replies.pop if output.finished else self._replies.get
        return reply.release() if (reply := find(output.request_id, None)) else []
