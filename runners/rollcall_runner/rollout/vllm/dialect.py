"""Speaks vLLM's token-in, token-out route."""

from __future__ import annotations

from typing import Any

import msgspec

from rollcall_runner.rollout.engine import Completion, Request
from rollcall_runner.rollout.replies import BadReply, checked_completion, decode, flat_logprobs
from rollcall_runner.rollout.vllm.guard import TOKEN_ROUTE, WRAPPED_ROUTE, WRAPPER

_FINAL_ONLY = 2  # vLLM's RequestOutputKind: build one reply, not one after each token


class _Token(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Token] | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    routed_experts: str | dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    prompt_logprobs: list[dict[str, Any] | None] | None = None


class VllmDialect:
    route = TOKEN_ROUTE

    def body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        parameters = {
            "max_tokens": sampling.max_response_len,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0.0,  # where one is left out, the Rust front end takes it from the model's generation_config.json
            "repetition_penalty": 1.0,
            "stop_token_ids": sampling.stop_token_ids,
            "logprobs": 0 if request.logprobs else None,
            "detokenize": False,
            "output_kind": _FINAL_ONLY,
        }
        if sampling.stop:  # vLLM seeks them in the text, which must then be spelt as ours is
            parameters |= {"stop": sampling.stop, "detokenize": True}
            parameters |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        if sampling.bad_words:
            parameters["bad_words"] = sampling.bad_words
        if request.prompt_logprobs:
            parameters["prompt_logprobs"] = 0
        return {"token_ids": request.prompt_ids, "cache_salt": request.cache_salt, "sampling_params": parameters}

    def parse(self, body: bytes, request: Request) -> Completion:
        reply = decode(body, _Reply)
        if len(reply.choices) != 1:
            raise BadReply(f"sent {len(reply.choices)} completions for one request")
        choice, of_prompt = reply.choices[0], None
        logprobs = [token.logprob for token in (choice.logprobs and choice.logprobs.content) or []]
        if reply.prompt_logprobs:
            if len(reply.prompt_logprobs) != len(request.prompt_ids):
                raise BadReply(f"consumed {len(reply.prompt_logprobs)} of {len(request.prompt_ids)} prompt ids")
            places = zip(request.prompt_ids[1:], reply.prompt_logprobs[1:], strict=True)
            of_prompt = flat_logprobs([(candidates or {}).get(str(token)) for token, candidates in places])
        ids = choice.token_ids or []
        return checked_completion(request, ids, logprobs, choice.finish_reason, choice.routed_experts, of_prompt)


class SmgDialect(VllmDialect):
    """Wraps requests for SMG, which takes ids only on SGLang's route. Our middleware unwraps them."""

    route = WRAPPED_ROUTE

    def body(self, request: Request) -> dict[str, Any]:
        return {"input_ids": request.prompt_ids, WRAPPER: super().body(request)}
