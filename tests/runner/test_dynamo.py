"""Dynamo's replies, in the shape that 1.4.2 sends, and what is refused before the queue."""

import json

import pytest
from tests.support.jobs import rl_settings

from rollcall.fit.limits import unsupported_training
from rollcall_runner.rollout.dynamo.dialect import DynamoDialect
from rollcall_runner.rollout.engine import Request, Sampling
from rollcall_runner.rollout.replies import BadReply

REQUEST = Request([5, 6], Sampling(1, 8, 1.0, 1.0, 0, [0]), version=3, session="a")


def reply(**changes):
    """`choices` is one log-prob short."""
    data = {"prompt_token_ids": [5, 6], "completion_token_ids": [7, 8, 0], "completion_logprobs": [-1, -2, -3]}
    choice = {"finish_reason": "stop", "logprobs": {"token_logprobs": [-1, -2]}}
    data = {key: value for key, value in (data | {"finished": True} | changes).items() if value is not None}
    return json.dumps({"choices": [choice], "nvext": {"engine_data": data}}).encode()


def test_ids_and_logprobs_both_come_from_engine_data():
    completion = DynamoDialect().parse(reply(), REQUEST)
    assert (completion.ids, completion.logprobs, completion.truncated) == ([7, 8, 0], [-1, -2, -3], False)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"completion_logprobs": None}, "3 token ids with 0 log-probs"),
        ({"completion_logprobs": [-1, -1e30, -3]}, "no finite number"),
        ({"completion_logprobs": [-1, True, -3]}, "malformed"),
        ({"prompt_token_ids": [1, 5, 6]}, "other prompt ids"),
        ({"finished": False}, "no finished"),
    ],
)
def test_a_reply_that_cannot_be_trained_on_is_refused(changes, words):
    with pytest.raises(BadReply, match=words):
        DynamoDialect().parse(reply(**changes), REQUEST)


def test_each_version_of_the_weights_has_its_own_salt():
    newer = Request(REQUEST.prompt_ids, REQUEST.sampling, version=4, session="a")
    first, second = (DynamoDialect().body(request)["nvext"] for request in (REQUEST, newer))
    assert first["token_data"] == [5, 6] and first["cache_salt"] != second["cache_salt"]


@pytest.mark.parametrize(
    ("framework", "gpus", "nodes", "rollout", "changes", "refused"),
    [
        ("dynamo-vllm", 4, 1, {"prefill-engines": 1}, {"rollout_gpus": 2}, []),
        ("dynamo-vllm", 1, 1, {"offload": "never"}, {}, []),
        ("dynamo-vllm", 1, 1, {}, {}, ["rollout.offload"]),
        ("dynamo-vllm", 16, 2, {}, {"rollout_gpus": 12}, ["rollout-gpus"]),
        ("dynamo-vllm", 4, 1, {"prefill-engines": 2}, {"rollout_gpus": 2}, ["rollout.prefill-engines"]),
        ("dynamo-vllm", 0, 1, {}, {"temperature": 2.5}, ["temperature"]),
        ("vllm", 4, 1, {"prefill-engines": 1}, {}, ["rollout.prefill-engines"]),
    ],
)
def test_a_layout_that_dynamo_cannot_run_is_refused(framework, gpus, nodes, rollout, changes, refused):
    settings = rl_settings(rollout={"engine": "vllm"} | rollout, **changes)
    assert [each.setting for each in unsupported_training(framework, "bf16", gpus, nodes, settings)] == refused
