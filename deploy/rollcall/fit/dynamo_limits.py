"""Refuses what training cannot do through Dynamo. Each refusal is a setting, a cause and a fix."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.spec.settings import RlKey, RlSettings

DYNAMO = "dynamo-vllm"
MOST_STOP_TOKENS = 4  # more get a bare HTTP 500


def dynamo_refusals(framework: str, gpus: int, nodes: int, settings: RlSettings) -> Iterator[tuple[RlKey, str, str]]:
    rollout, ranks, dedicated = settings.rollout, gpus or settings.cpu_ranks, settings.rollout_gpus
    prefill, engines = rollout.prefill_engines or 0, (dedicated or ranks) // settings.rollout_tp
    if framework != DYNAMO:
        if prefill:
            yield (
                "rollout.prefill-engines",
                "only Dynamo keeps prefill and decode apart.",
                f"Use `framework: {DYNAMO}`.",
            )
        return
    if rollout.engine != "vllm":
        yield "rollout.engine", "Dynamo's workers are vLLM's.", "Drop `rollout.engine`, or use `framework: vllm`."
    if rollout.router != "direct":
        yield "rollout.router", "Dynamo's frontend is the router.", "Drop `rollout.router`."
    if (dedicated or ranks) > ranks // nodes:
        yield "rollout-gpus", "Dynamo's workers stay on one node.", f"Set `rollout-gpus` to at most {ranks // nodes}."
    if gpus and not dedicated and rollout.offload != "never":
        fix = "Set `rollout-gpus`; or, if both fit side by side, `rollout.offload: never`."
        yield "rollout.offload", "Dynamo's workers cannot be offloaded.", fix
    if prefill and prefill >= engines:
        cause = f"{prefill} prefill engine(s) leave none of the job's {engines} to decode."
        yield "rollout.prefill-engines", cause, "Lower it, or add engines."
    if prefill and settings.routing_replay:
        yield (
            "routing-replay",
            "a decoding worker does not know the prompt's experts.",
            "Drop it, or `prefill-engines`.",
        )
    if len(set(settings.stop_token_ids)) > MOST_STOP_TOKENS:
        yield "stop-token-ids", f"Dynamo takes at most {MOST_STOP_TOKENS}, with the model's own.", "Give fewer."
    if any(word.replace("_", "-").startswith("--logprobs-mode") for word in rollout.extra_args):
        yield "rollout.extra-args", "Dynamo's RL mode gives only processed log-probs.", "Drop `--logprobs-mode`."
