"""Speaks Dynamo's token-in, token-out extension of the completions route, `nvext`."""

from __future__ import annotations

from typing import Any

import msgspec

from rollcall.fit.dynamo_limits import MOST_STOP_TOKENS
from rollcall.spec import UserError
from rollcall_runner.rollout.engine import Completion, Request
from rollcall_runner.rollout.replies import BadReply, checked_completion, decode, flat_logprobs

SERVED_NAME = "model"


class _EngineData(msgspec.Struct):
    finished: bool = False
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    completion_logprobs: list[float] | None = None  # left out where their number is wrong
    prompt_logprobs: list[dict[int, Any] | None] | None = None
    routed_experts: dict[str, Any] | None = None


class _Extension(msgspec.Struct):
    engine_data: _EngineData | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    nvext: _Extension | None = None


class DynamoDialect:
    route = "/v1/completions"

    def body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        if len(sampling.stop_token_ids) > MOST_STOP_TOKENS:
            raise UserError(
                f"Dynamo takes at most {MOST_STOP_TOKENS} stop tokens, but with the model's own there are "
                f"{len(sampling.stop_token_ids)}. Give fewer, or use `framework: vllm`."
            )
        body = {
            "model": SERVED_NAME,
            "prompt": request.prompt_ids,
            "max_tokens": sampling.max_response_len,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": sampling.stop_token_ids,
            "logprobs": 0,
            "nvext": {
                "token_data": request.prompt_ids,  # with it, the model's own sampling defaults do not apply
                "cache_salt": request.cache_salt,
                "extra_fields": ["engine_data"],
            },
        }
        if sampling.bad_words_token_ids:
            body["bad_words_token_ids"] = sampling.bad_words_token_ids
        if request.prompt_logprobs:
            body["prompt_logprobs"] = 0
        return body

    def parse(self, body: bytes, request: Request) -> Completion:
        """Parses ids and log-probs from `engine_data`. Those in `choices` follow the text, and may be fewer."""
        reply = decode(body, _Reply)
        if len(reply.choices) != 1:
            raise BadReply(f"sent {len(reply.choices)} completions for one request")
        data = reply.nvext.engine_data if reply.nvext else None
        if not data or not data.finished:
            raise BadReply("sent no finished `engine_data`")
        if data.prompt_token_ids != request.prompt_ids:
            raise BadReply("consumed other prompt ids than it was sent")
        of_prompt = None
        if data.prompt_logprobs and len(data.prompt_logprobs) == len(request.prompt_ids):
            places = zip(request.prompt_ids[1:], data.prompt_logprobs[1:], strict=True)
            of_prompt = flat_logprobs([(candidates or {}).get(token) for token, candidates in places])
        ids, logprobs = data.completion_token_ids or [], data.completion_logprobs or []
        ending = reply.choices[0].finish_reason
        return checked_completion(request, ids, logprobs, ending, data.routed_experts, of_prompt)
