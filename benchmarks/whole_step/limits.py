"""Works out the least time in which a GPU could make a step. Arithmetic bounds training, and memory decoding."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.whole_step.task import SAMPLES_PER_PROMPT, Lengths

from rollcall.fit.model_shape import ModelShape


class Card(NamedTuple):
    tflops: float  # of dense bf16
    terabytes_per_s: float


CARDS = {"NVIDIA H100 80GB HBM3": Card(989.4, 3.35), "NVIDIA H200": Card(989.4, 4.8)}


def training_flops(model: ModelShape, lengths: Lengths) -> float:
    """Counts a group's prompt once, and no padding, masked attention or head for prompts."""
    prompts, replies = (sum(side) for side in zip(*lengths, strict=True))
    squares = sum(prompt**2 / SAMPLES_PER_PROMPT + reply * (2 * prompt + reply) for prompt, reply in lengths)
    blocks = model.layers * model.block_without_experts * (prompts / SAMPLES_PER_PROMPT + replies)
    return 6 * (blocks + model.layers * model.heads * model.head_size * squares + model.embedding * replies)


def decoding_bytes(model: ModelShape, lengths: Lengths) -> float:
    """Counts the weights once for a token of every sample, and the KV cache with a group's prompt once, in bf16."""
    passes = sum(reply for _, reply in lengths) / len(lengths)
    cached = sum(reply * (prompt / SAMPLES_PER_PROMPT + (reply - 1) / 2) for prompt, reply in lengths)
    weights = model.layers * model.block_without_experts + model.embedding
    return 2 * (passes * weights + cached * 2 * model.layers * model.kv_heads * model.head_size)


def shares_of_limit(
    card: Card, model: ModelShape, steps: Sequence[Lengths], seconds: dict[str, float], is_on_policy: bool
) -> dict[str, float]:
    """Divides the least times by the measured means. Stale samples are written in all phases, so none is judged."""
    if model.experts or model.family.delta_net or model.family.window:
        return {}  # The counts are for full attention and plain MLPs.
    training = sum(training_flops(model, each) for each in steps) / len(steps) / (card.tflops * 1e12)
    decoding = sum(decoding_bytes(model, each) for each in steps) / len(steps) / (card.terabytes_per_s * 1e12)
    phases = {
        "training_share_of_peak_compute": training / seconds["training_s"],
        "generation_share_of_peak_bandwidth": decoding / seconds["generation_s"],
    }
    return (phases if is_on_policy else {}) | {"step_share_of_limit": (training + decoding) / seconds["step_s"]}
