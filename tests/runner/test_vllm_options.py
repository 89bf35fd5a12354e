"""The flags that a job gives its vLLM engines."""

import numpy
import pytest

from rollcall.config.schema import declared_settings
from rollcall.spec.settings import RlSettings

torch = pytest.importorskip("torch")


def engine_seed(seed, number):
    from rollcall_runner.rollout.vllm.options import rollout_arguments

    words = rollout_arguments(RlSettings({"seed": seed}), torch.float32, number)
    return int(words[words.index("--seed") + 1])


@pytest.mark.parametrize("seed", [0, 20261229, declared_settings("rl")["seed"]["maximum"]])
def test_every_valid_seed_gives_each_engine_its_own_that_numpy_takes(seed):
    draws = {numpy.random.RandomState(engine_seed(seed, number)).rand() for number in range(2)}
    assert len(draws) == 2


def test_a_small_seed_gives_the_engine_the_one_that_it_always_had():
    assert engine_seed(7, 1) == 7001
