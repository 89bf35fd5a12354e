"""The estimate against the peaks that `python -m benchmarks.training.phases` measured on an H200."""

import pytest
from tests.checks.test_fit import QWEN3_30B

from rollcall.fit.kv_cache import fixed_cache_bytes
from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape
from rollcall.spec.settings import RlSettings

SETTINGS = {
    **{"gpus": 1, "steps": 2, "save-interval": 2, "global-batch-size": 4, "max-response-len": 1024},
    **{"max-tokens-per-gpu": 4096, "recompute": True, "grad-dtype": "bf16", "optimizer": "cpu-adam"},
    "fixed-samples": True,
    "rollout": {"offload": "always", "extra-args": ["--kv-cache-memory-bytes", "7G"]},
}
# GiB on the GPU and on the host, in the fresh job and in the resumed one
MEASURED = {
    "start-up": ([14.72, 14.72], [37.33, 36.97]),
    "fixed samples": ([19.78], [43.2]),
    "resume": ([14.72], [41.0]),
    "weight sync": ([18.38, 18.02], [51.64, 47.92]),
    "generation": ([19.56, 18.21], [51.64, 46.64]),
    "training": ([17.54, 17.08], [51.64, 47.92]),
    "save": ([16.05], [53.55]),
    "export": ([14.7, 14.31], [52.9, 49.33]),
}
MEMORY = Memory(ModelShape.of(QWEN3_30B | {"num_hidden_layers": 4}), RlSettings(SETTINGS), "bf16", 140.4 * GIB)


@pytest.mark.parametrize("phase", MEASURED)
def test_each_phase_is_under_its_estimate_and_within_15_percent(phase):
    for terms, peaks in zip((MEMORY.phases()[phase], MEMORY.host_phases(1)[phase]), MEASURED[phase], strict=True):
        assert max(peaks) <= sum(terms.values()) / GIB <= 1.15 * min(peaks)


def test_a_node_is_asked_for_a_reserve_above_the_fullest_phase():
    fullest = max(sum(terms.values()) for terms in MEMORY.host_phases(1).values())
    assert sum(MEMORY.host(1).values()) - fullest == 7.5 * GIB


@pytest.mark.parametrize(
    ("words", "size"),
    [
        (["--max-num-seqs", "16"], 0),
        (["--kv-cache-memory-bytes", "1000"], 1000),
        (["--kv_cache_memory_bytes=2.5g", "--enforce-eager"], 2.5e9),
        (["--kv-cache-memory-bytes", "1G", "--kv-cache-memory-bytes", "64M"], 64 * 2**20),
        (["--kv-cache-memory-bytes", "lots"], 0),
    ],
)
def test_a_fixed_cache_is_read_as_vllm_reads_it(words, size):
    assert fixed_cache_bytes(words) == size
