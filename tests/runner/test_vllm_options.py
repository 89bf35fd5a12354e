"""The flags that a job gives its vLLM engines."""

import numpy
import pytest

from rollcall.config.schema import declared_settings
from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape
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


@pytest.mark.parametrize(
    "own", [["--max_cudagraph_capture_size=64"], ["-cc.mode=0"], ["-O1"], ["--max-num-seqs", "8"], ["-sc", "{}"]]
)
def test_our_sizes_of_graphs_give_way_to_a_flag_that_sets_them(own):
    from rollcall_runner.rollout.vllm.options import graph_arguments

    assert graph_arguments(RlSettings({"rollout": {"extra-args": ["--block-size", "32"]}}))[-1] == "1024"
    assert not graph_arguments(RlSettings({"rollout": {"extra-args": own}}))


@pytest.mark.parametrize(
    ("rollout", "most"),
    [
        ({}, 194),  # vLLM would have about 850 blocks of 17 MB, and refuse its own 1,024 sequences
        ({"extra-args": ["--kv-cache-memory-bytes", "2g"]}, 27),
        ({"extra-args": ["--kv_cache_memory_bytes=1000000"]}, 1),
        ({"extra-args": ["--kv-cache-memory-bytes", "80g"]}, None),
    ],
)
def test_an_engine_gets_no_more_sequences_than_it_has_recurrent_states_for(rollout, most):
    from benchmarks.training.workload import config_of

    from rollcall_runner.rollout.vllm.options import sequence_arguments

    config = config_of("Qwen3.5-4-layers")
    nine_billion = ModelShape.of(config | {"text_config": config["text_config"] | {"num_hidden_layers": 32}})
    memory = Memory(nine_billion, RlSettings({"gpus": 1, "rollout": rollout}), "bf16", 80 * GIB)
    assert sequence_arguments(memory) == (["--max-num-seqs", str(most)] if most else [])


def test_the_padding_of_recurrent_states_counts():
    from benchmarks.training.workload import config_of

    from rollcall_runner.rollout.vllm.options import sequence_arguments

    config, kinds = config_of("Qwen3.5-4-layers"), ["linear_attention", "full_attention"] * 2
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "num_key_value_heads": 2, "layer_types": kinds}
    model = ModelShape.of(config | {"text_config": config["text_config"] | heads})
    settings = RlSettings({"gpus": 1, "rollout": {"extra-args": ["--kv-cache-memory-bytes", "1G"]}})
    # vLLM 0.26 makes 963 blocks of this, where the bare states would fit 1,024 times. A sequence takes two blocks.
    assert 450 < int(sequence_arguments(Memory(model, settings, "bf16", 80 * GIB))[1]) <= 963 // 2
