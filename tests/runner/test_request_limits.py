"""What `check` lets through, vLLM must take in a request."""

import dataclasses
import re

import pytest
from tests.e2e.test_training_vllm import CPU_BUILD
from tests.support.jobs import rl_settings

from rollcall.fit.limits import unsupported_training
from rollcall.fit.temperature_limits import HIGHEST, LOWEST
from rollcall.spec.releases import release_of
from rollcall_runner.rollout.engine import Sampling
from rollcall_runner.rollout.vllm.request_limits import DEFAULTS, limit_variables

PLAIN = Sampling(1, 8, 1.0, 1.0, 0, [0])
FIRST_RUNNER = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
HELD_OUT = {"data": {"path": "a.jsonl"}}


@pytest.mark.parametrize(
    ("changes", "until_0_27", "from_0_28"),
    [
        ({"stop": list("abcd"), "stop_token_ids": [1] * 128, "bad_words_token_ids": [[1] * 8] * 128}, {}, {}),
        ({"stop": list("abcde")}, {}, {"VLLM_MAX_STOP_STRINGS": "5"}),
        ({"stop_token_ids": list(range(129))}, {}, {"VLLM_MAX_STOP_TOKEN_IDS": "129"}),
        ({"bad_words_token_ids": [[1]] * 129}, FIRST_RUNNER, {"VLLM_MAX_NUM_BAD_WORDS": "129"}),
        ({"bad_words_token_ids": [[1] * 205] * 5}, FIRST_RUNNER, {"VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": "1025"}),
    ],
)
def test_a_limit_is_lifted_only_if_training_or_an_evaluation_passes_it(changes, until_0_27, from_0_28):
    samplings = [PLAIN, dataclasses.replace(PLAIN, **changes), PLAIN]
    found = [limit_variables(release_of(version), samplings) for version in ("0.26.0", "0.27.1", "0.28.0", "0.36.0")]
    assert found == [until_0_27] * 2 + [from_0_28] * 2


@pytest.mark.parametrize(
    ("engine", "changes", "refused"),
    [
        ("vllm", {"temperature": 2, "eval": HELD_OUT | {"temperature": 1e-6}}, []),
        ("vllm", {"temperature": 0.01}, []),
        ("vllm", {"temperature": 2.5}, ["temperature"]),
        ("vllm", {"temperature": 0.005}, ["temperature"]),
        ("vllm", {"temperature": 0.005, "steps": 0, "eval": HELD_OUT}, []),
        ("vllm", {"eval": HELD_OUT | {"temperature": 3}}, ["eval.temperature"]),
        ("vllm", {"eval": {"sets": {"hot": HELD_OUT | {"temperature": 3}}}}, ["eval.sets"]),
        ("embedded", {"temperature": 2.5}, []),
    ],
)
def test_a_temperature_that_vllm_would_not_sample_at_is_refused(engine, changes, refused):
    settings = rl_settings(rollout={"engine": engine}, **changes)
    assert [each.setting for each in unsupported_training("vllm", "bf16", 1, 1, settings)] == refused


@pytest.mark.skipif(not CPU_BUILD.exists(), reason="`make test` installs vLLM's CPU build")
def test_the_limits_are_those_in_vllms_source():
    (package,) = CPU_BUILD.glob("lib/*/site-packages/vllm")
    files = "envs.py", "sampling_params.py", "v1/worker/gpu/sample/bad_words.py"
    source = "".join((package / name).read_text() for name in files)
    theirs = re.findall(r"^ *(?:VLLM_)?(MAX_\w*(?:BAD_WORDS|STOP_)\w*)(?:: int)? = (\d+)", source, re.MULTILINE)
    assert theirs and {(f"VLLM_{name}", int(value)) for name, value in theirs} <= DEFAULTS.items()
    assert float(re.search(r"_MAX_TEMP = (\S+)", source)[1]) == LOWEST
    assert float(re.search(r"if self\.temperature > (\S+):", source)[1]) == HIGHEST
