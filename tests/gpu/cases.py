"""The jobs of `make test-gpu`. The two Qwen3-30B-A3B layouts are read from the shipped entry, so they follow it."""

from dataclasses import dataclass, field
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
EXPERTS, TOP_K = 16, 4
_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "initializer_range": 0.04,
}
_MOE = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 512, "norm_topk_prob": True}
MODELS = {"dense": ("qwen3", _SHAPE), "moe": ("qwen3_moe", _SHAPE | _MOE | {"tie_word_embeddings": False})}
# One update at this rate moves the log-probs far beyond the limit of their gap, so a missed sync shows.
COMMON = {"steps": 3, "lr": 5e-4, "max-response-len": 6, "max-tokens-per-gpu": 256, "save-interval": 0}
OFFLOADING, GRAPHS = {"offload": "always"}, {"enforce-eager": False}
# Replies differ in length, and take longer than an update, so that some are under way at a sync.
STALE = {"max-staleness": 4, "importance-cap": 2.0, "steps": 5, "samples-per-prompt": 2, "prompts-per-step": 3}
STALE |= {"max-response-len": 440, "max-tokens-per-gpu": 4096, "stop-token-ids": [70]}


@dataclass(frozen=True)
class Case:
    model: str
    gpus: int
    settings: dict = field(default_factory=dict)
    rollout: dict = field(default_factory=dict)
    nodes: int = 1
    framework: str = "vllm"
    needs: str | None = None  # a module without which it is skipped
    hook: str | None = "gradients"  # a function of hooks.py


def _shipped(name, **changes):
    entry = yaml.safe_load((ROOT / "configs/nvidia-master.yaml").read_text())["qwen3moe-bf16-h100-vllm"]
    (scenario,) = [each for each in entry["scenarios"]["rl"] if each["name"] == name]
    given = scenario | scenario["search-space"][0]
    keys = ("tp", "pp", "ep", "rollout-tp", "recompute", "grad-dtype", "optimizer")
    return Case("moe", given["gpus"], {key: given[key] for key in keys if key in given} | changes, OFFLOADING)


CASES = {
    "promotion": _shipped("promotion", logp="native"),
    "pregate": _shipped("pregate", **{"logp": "fused", "fixed-samples": True, "save-interval": 2}),
    "replay": Case("moe", 2, {"ep": 2, "rollout-tp": 2, "routing-replay": True}),
    "dp-router": Case("dense", 2, {"kl-coef": 0.01}, OFFLOADING | {"router": "round_robin"}, needs="vllm_router"),
    "cp": Case("moe", 4, {"tp": 2, "cp": 2, "ep": 4, "fixed-samples": True}),
    "pp": Case("dense", 2, {"pp": 2, "rollout-tp": 2}),
    # Three replicas train across both nodes, and their weights cross to the second's engine.
    "nodes": Case("dense", 4, {"rollout-gpus": 1}, nodes=2),
    "overlap": Case("dense", 2, {"rollout-gpus": 1, "overlap": True, "importance-cap": 2.0}, hook=None),
    "stale-offload": Case("moe", 1, STALE | {"routing-replay": True}, OFFLOADING, hook=None),
    "stale-replay": Case("moe", 1, STALE | {"routing-replay": True}, {"offload": "never"}, hook=None),
    "graphs": Case("moe", 1, {}, OFFLOADING | GRAPHS, hook=None),
    "graphs-tp": Case("dense", 2, {"rollout-tp": 2}, GRAPHS, hook=None),
    "dynamo": Case("dense", 1, {}, {"offload": "never"}, framework="dynamo-vllm", needs="dynamo", hook=None),
    "withheld": Case("moe", 1, hook="withheld_sync"),
    # The embedded engine draws the same samples after a resume, which vLLM does not.
    "resume": Case(
        "moe",
        2,
        {"tp": 2, "ep": 2, "optimizer": "cpu-adam", "grad-dtype": "bf16", "save-interval": 2},
        {"engine": "embedded"},
        hook="killed_after_the_third_update",
    ),
}
