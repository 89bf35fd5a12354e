"""Validates replies in any dialect. One that cannot be trained on as it is gets refused, never padded or cut."""

from __future__ import annotations

import base64
import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import numpy
import torch

from rollcall_runner.rollout.engine import Completion, Request

T = TypeVar("T")
NO_LOGPROB = -9999.0  # vLLM's stand-in for -inf or a missing value; Dynamo's is lower


class BadReply(Exception):
    """A reply is unusable, and the client retries a few times. The message completes "the engine ..."."""


def decode(body: bytes, kind: type[T]) -> T:
    """Decodes only the fields that `kind` declares, which accounts for most of the client's speed."""
    try:
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Python's servers may write NaN and Infinity, which JSON lacks
            return msgspec.convert(json.loads(body), kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise BadReply(f"sent a malformed reply ({error})") from error


def checked_completion(
    request: Request,
    ids: list[int],
    logprobs: list[float],
    finish_reason: str | None,
    routed_experts: str | Mapping[str, Any] | None = None,
    prompt_logprobs: list[float] | None = None,
) -> Completion:
    is_cut = request.may_be_cut and finish_reason == "abort"
    if is_cut and not ids:
        return Completion([], [], truncated=True)
    if finish_reason not in ("stop", "length") and not is_cut:
        raise BadReply(f"ended a completion with `{finish_reason}`")
    if not ids or (len(ids) != len(logprobs) and (request.logprobs or logprobs)):
        raise BadReply(f"sent {len(ids)} token ids with {len(logprobs)} log-probs")
    if min(ids) < 0 or len(ids) > request.sampling.max_response_len:
        raise BadReply(f"sent a negative token id, or more than the {request.sampling.max_response_len} asked for")
    if not math.isfinite(sum(logprobs)) or min(logprobs, default=0) <= NO_LOGPROB:  # no drawn token is impossible
        raise BadReply("sent a log-prob that is no finite number, so its weights or precision are broken")
    if request.prompt_logprobs and len(prompt_logprobs or []) != len(request.prompt_ids) - 1:
        raise BadReply(f"sent {len(prompt_logprobs or [])} log-probs for a prompt of {len(request.prompt_ids)} ids")
    routes = _routes(routed_experts, len(request.prompt_ids) + len(ids) - 1) if routed_experts else None
    return Completion(ids, logprobs, finish_reason != "stop", routes, prompt_logprobs)


def flat_logprobs(nested: Any) -> list[float]:
    """Flattens log-probs from nested lists and `{logprob: x}`, with -inf, NaN and null as `NO_LOGPROB`."""
    flat: list[float] = []
    levels: list[Iterator[Any]] = [iter([nested])]
    while levels:
        for value in levels[-1]:
            if isinstance(value, list):
                levels.append(iter(value))
                break
            number = value.get("logprob") if isinstance(value, dict) else value
            if number is not None and type(number) not in (int, float):
                raise BadReply(f"sent {number!r} for a log-prob")
            flat.append(max(float(number), NO_LOGPROB) if number is not None and math.isfinite(number) else NO_LOGPROB)
        else:
            levels.pop()
    return flat


def _routes(encoded: str | Mapping[str, Any], tokens: int) -> torch.Tensor:
    try:
        routes = _array(encoded)
    except (ValueError, TypeError, KeyError, EOFError) as error:
        raise BadReply(f"sent routed experts that cannot be decoded ({error})") from error
    if routes.ndim != 3 or routes.dtype.kind not in "iu" or not routes.size:
        raise BadReply(f"sent routed experts of shape {routes.shape} and type {routes.dtype}")
    if len(routes) != tokens:
        raise BadReply(f"sent the experts of {len(routes)} tokens where it consumed {tokens}")
    routed = routes[:, routes.any(axis=(0, 2)).argmax() :]  # a model's first blocks may have no experts, and are zeros
    if routes.min() < 0 or (numpy.diff(numpy.sort(routed)) == 0).any():
        raise BadReply("sent a token's experts with one missing or repeated. Drop `routing-replay`")
    return torch.from_numpy(routes.astype(numpy.uint8 if routes.dtype == numpy.uint8 else numpy.int16))


def _array(encoded: str | Mapping[str, Any]) -> numpy.ndarray:
    """Decodes an array: vLLM sends base64 of a .npy file, and Dynamo `{data, shape, dtype}` in base64 or base85."""
    if isinstance(encoded, str):
        return numpy.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    dtype, shape = numpy.dtype(encoded["dtype"]), encoded["shape"]
    try:
        data = base64.b64decode(encoded["data"], validate=True)
    except ValueError:
        data = b""
    if len(data) != math.prod(shape) * dtype.itemsize:  # base85 can pass for base64, but not at the right length
        data = base64.b85decode(encoded["data"])
    return numpy.frombuffer(data, dtype).reshape(shape)
