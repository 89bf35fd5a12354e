"""Tokens in, tokens out: what is asked of vLLM, and which of its replies may be trained on."""

import asyncio
import base64
import dataclasses
import io
import json
import math

import numpy
import pytest
from tests.support.mock_vllm import MockVllm, reply

from rollcall_runner.rollout import client
from rollcall_runner.rollout.client import Client, RequestFailed
from rollcall_runner.rollout.engine import Completion, Request, Sampling
from rollcall_runner.rollout.replies import NO_LOGPROB, BadReply, flat_logprobs
from rollcall_runner.rollout.vllm.dialect import VllmDialect

pytestmark = pytest.mark.slow  # for importing torch
REQUEST = Request([7, 8], Sampling(1, 4, 1.0, 1.0, 0, [2]), version=3, session="s")


def parse(answer, **changes):
    return VllmDialect().parse(json.dumps(answer).encode(), dataclasses.replace(REQUEST, **changes))


def test_a_reply_keeps_its_ids():
    assert parse(reply([4, 5], [-1.0, 0], "length")) == Completion([4, 5], [-1.0, 0], truncated=True)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (reply([4, 5], [-1.0]), "2 token ids with 1 log-probs"),
        (reply([]), "0 token ids"),
        (reply([4], [-1.0], "abort"), "`abort`"),
        (reply([4], [math.nan]), "no finite number"),
        (reply([4], [-math.inf]), "no finite number"),
        (reply([4], [-9999.0]), "no finite number"),
        (reply([4], [True]), "got `bool`"),
        (reply([4], [None]), "got `null`"),
        (reply(["4"]), "got `str`"),
        (reply([-4]), "negative"),
        (reply([4] * 5), "more than the 4"),
        ({"choices": []}, "0 completions"),
        ({"error": "no"}, "malformed"),
    ],
)
def test_a_broken_reply_is_refused(bad, message):
    with pytest.raises(BadReply, match=message):
        parse(bad)


def test_a_reply_may_lack_logprobs_only_where_none_were_asked_for():
    bare = {"choices": [{"token_ids": [4, 5], "logprobs": None, "finish_reason": "stop"}]}
    assert parse(bare, logprobs=False) == Completion([4, 5], [], truncated=False)
    with pytest.raises(BadReply, match="2 token ids with 0 log-probs"):
        parse(bare)
    with pytest.raises(BadReply, match="2 token ids with 1 log-probs"):
        parse(reply([4, 5], [-1.0]), logprobs=False)


def npy(array):
    stored = io.BytesIO()
    numpy.save(stored, array)
    return base64.b64encode(stored.getvalue()).decode()


def raw(encode):
    return lambda array: {"data": encode(array.tobytes()).decode(), "shape": array.shape, "dtype": str(array.dtype)}


@pytest.mark.parametrize("encode", [npy, raw(base64.b64encode), raw(base64.b85encode)])
@pytest.mark.parametrize(("dtype", "last"), [("uint8", 255), ("uint16", 300), ("int32", 300), ("int64", 5)])
def test_routed_experts_are_read_in_every_encoding(encode, dtype, last):
    routes = [[[0, 0], [0, 1]], [[0, 0], [last, 2]]]  # the first block has no experts
    assert parse(reply([4], routed_experts=encode(numpy.array(routes, dtype)))).routes.tolist() == routes


@pytest.mark.parametrize(
    ("encoded", "message"),
    [
        (npy(numpy.array([[[0, 1]], [[2, 2]]])), "missing or repeated"),
        (npy(numpy.array([[[0, 1]], [[-1, 2]]])), "missing or repeated"),
        (npy(numpy.array([[[0, 1]]])), "1 tokens where it consumed 2"),
        (npy(numpy.zeros((2, 1, 2))), "float64"),
        ({"data": "AAAA", "shape": [2, 1, 2], "dtype": "int32"}, "cannot be decoded"),
        ("AAAA", "cannot be decoded"),
    ],
)
def test_wrong_routed_experts_are_refused(encoded, message):
    with pytest.raises(BadReply, match=message):
        parse(reply([4], routed_experts=encoded))


def test_prompt_logprobs_are_those_of_the_prompts_own_ids_and_finite():
    answer = reply([4]) | {"prompt_logprobs": [None, {"1": {"logprob": -0.1}, "8": {"logprob": -3.0}}]}
    assert parse(answer, prompt_logprobs=True).prompt_logprobs == [-3.0]
    answer["prompt_logprobs"][1]["8"]["logprob"] = -math.inf
    assert parse(answer, prompt_logprobs=True).prompt_logprobs == [NO_LOGPROB]
    with pytest.raises(BadReply, match="0 log-probs for a prompt of 2"):
        parse(reply([4]), prompt_logprobs=True)


def test_nested_logprobs_flatten_in_order():
    deep = [-2.0]
    for _ in range(5000):
        deep = [deep]
    assert flat_logprobs([-1, deep, [{"logprob": math.nan}, [], -1e30], None]) == [-1, -2, *[NO_LOGPROB] * 3]
    with pytest.raises(BadReply, match="True"):
        flat_logprobs([[True]])


def ask(answers, request=REQUEST):
    async def run(url):
        async with Client(url, VllmDialect()) as connection:
            return await connection.generate(request), connection.retries

    with MockVllm(lambda body: answers.pop(0)) as server:
        return *asyncio.run(run(server.url)), server.asked


def test_a_request_is_sent_again_until_one_whole_reply_comes(monkeypatch):
    monkeypatch.setattr(client, "_PAUSES_S", [0] * 2)
    completion, retries, asked = ask([None, reply([4, 5], [-1.0]), 503, reply([6])])
    assert (completion.ids, retries) == ([6], 3)
    assert asked == [("s", VllmDialect().body(REQUEST))] * 4


@pytest.mark.parametrize(
    ("answers", "message"),
    [([reply([4, 5], [-1.0])] * 3, "3 tries.*2 token ids with 1"), ([400], "HTTP 400"), ([500] * 3, "HTTP 500")],
)
def test_the_tries_are_bounded(monkeypatch, answers, message):
    monkeypatch.setattr(client, "_PAUSES_S", [0] * 2)
    answers = [*answers, reply([6])]
    with pytest.raises(RequestFailed, match=message):
        ask(answers)
    assert len(answers) == 1


def test_each_weight_version_and_each_users_salt_has_its_own_cache():
    requests = [
        dataclasses.replace(REQUEST, version=version, sampling=dataclasses.replace(REQUEST.sampling, cache_salt=salt))
        for version in (1, 11)
        for salt in ("", "mine")
    ]
    assert len({VllmDialect().body(request)["cache_salt"] for request in requests}) == 4
