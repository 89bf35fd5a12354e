"""Runs inside verl's processes, at its own points of extension: the reward, the agent loops and the sampler."""

import json
from pathlib import Path
from typing import Any

import ray
from benchmarks.whole_step.gate import wait_for_turn
from benchmarks.whole_step.task import reward
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync

_POLL_S = 0.05  # verl's own 2 s, which no setting changes, would cost it a second a step


def compute_score(solution_str: str, **_: Any) -> float:
    return reward(solution_str, None)


class TokensOnly(SingleTurnAgentLoop):
    """Spares vLLM's one front-end process from decoding text that verl never reads."""

    async def run(self, sampling_params: dict[str, Any], **given: Any) -> Any:
        return await super().run(sampling_params | {"detokenize": False}, **given)


class HeldManager(AgentLoopManagerTQ):
    """Holds verl before it sends its first prompts."""

    _has_turn = False

    def generate_sequences(self, prompts: Any) -> None:
        if not self._has_turn:
            # Ray starts these in the background, and they must not do so during another peer's steps.
            workers = [*self.agent_loop_workers, *self.reward_loop_worker_handles]
            ray.get([worker.__ray_ready__.remote() for worker in workers])
            wait_for_turn()
            self._has_turn = True
        super().generate_sequences(prompts)


class _Recording:
    """Notes the lengths of each step's samples, of which verl logs only the mean."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**given | {"poll_interval": _POLL_S})
        self._lengths = Path(given["sampler_kwargs"]["lengths"])

    def sample(self, **given: Any) -> Any:
        batch, metrics = super().sample(**given)  # type: ignore[misc]
        with self._lengths.open("a") as file:
            print(json.dumps([(tag["prompt_len"], tag["response_len"]) for tag in batch.tags]), file=file)
        return batch, metrics


class OnPolicySampler(_Recording, ReplayBuffer):
    pass


class StaleSampler(_Recording, ReplayBufferAsync):
    pass
