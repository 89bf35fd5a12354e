"""What an `rl` job holds on its fullest GPU in each phase, and on a node's host. All sizes are in bytes.

The terms follow the tensors that the trainer keeps. docs/fit.md compares their sum with measured peaks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from rollcall.fit.model_shape import ModelShape
from rollcall.spec.algorithms import Objective
from rollcall.spec.settings import RlSettings

GIB = 2**30
BUCKET_BYTES = 512 * 2**20
Terms = dict[str, float]

# Outside PyTorch's count: what CUDA and its libraries hold in each process, NCCL's buffers between GPUs, and blocks
# that the allocator cannot reuse.
_ENGINE_CONTEXT, _TRAINER_CONTEXT, _NCCL, _FRAGMENTATION = 1.0 * GIB, 2.0 * GIB, 1.0 * GIB, 0.05
_SLEEPING_ENGINE = 1.5 * GIB
_ENGINE_WORKSPACE = 2 * GIB
_HOST_PER_PROCESS = 5 * GIB
_PINNED_ROUNDING = 4 / 3  # PyTorch rounds pinned blocks up to a power of two
_FUSED_LOSS_BUDGET, _LEAN_KERNEL = 1.5 * GIB, 0.3 * GIB


@dataclass(frozen=True)
class Memory:
    model: ModelShape
    settings: RlSettings
    precision: str
    gpu_bytes: float

    @property
    def gpus(self) -> int:
        return self.settings.gpus

    def trainer(self) -> Terms:
        """Estimates the trainer's peak, as `perf/peak_vram_bytes` counts it."""
        moments = {"activations": self._backward_peak(), "update": self._update_peak()}
        fullest = max(moments, key=lambda name: moments[name])
        return self._trainer_state() | {fullest: moments[fullest], "bucket": self._bucket}

    def engine_minimum(self) -> Terms:
        """vLLM refuses to start unless its share of the GPU holds this."""
        model, ranks = self.model, self.settings.rollout_tp
        per_token = 2 * model.layers * math.ceil(model.kv_heads / ranks) * model.head_size * self._width
        cache = per_token * (self.settings.max_prompt_len + self.settings.max_response_len)
        return {"weights": self._engine_weights, "one sequence's cache": cache, "workspace": _ENGINE_WORKSPACE}

    @property
    def engine_share(self) -> float:
        return float(self.settings.rollout.gpu_memory_utilization * self.gpu_bytes)

    @property
    def takes_turns(self) -> bool:
        if not self._is_colocated:
            return False
        if (offload := self.settings.rollout.offload) != "auto":
            return offload == "always"
        # Taking turns is slower, but a wrong guess here would end the job.
        return sum(self._training(self.engine_share).values()) > 0.9 * self.gpu_bytes

    def phases(self) -> dict[str, Terms]:
        overhead, bucket = self._process_overhead, self._bucket
        generation = {"vLLM": self.engine_share + _ENGINE_CONTEXT, "bucket": bucket, "overhead": overhead}
        if not self._is_colocated:
            generation["bucket"] *= 2  # one to receive in, and one that vLLM reads
            engines = {"generation": generation} if self.settings.rollout.engine == "vllm" else {}
            return {"training": self._training(0)} | engines
        if not self.takes_turns:
            return {"training": self._training(self.engine_share + _ENGINE_CONTEXT)}
        sync = {"weights": self._parameters * self._width, "vLLM": self._engine_weights + _SLEEPING_ENGINE}
        sync |= {"bucket": bucket + self._gathered, "overhead": overhead}
        return {"training": self._training(_SLEEPING_ENGINE), "weight sync": sync, "generation": generation}

    def host(self, gpus_on_node: int) -> Terms:
        state, trainers = self._trainer_state(), min(gpus_on_node, self._trainers)
        terms: Terms = {"processes": _HOST_PER_PROCESS * (1 + 2 * gpus_on_node)}
        if self.settings.optimizer == "cpu-adam":  # two moments; master weights and gradients, both pinned
            terms["Adam"] = trainers * self._adam_parameters * (8 + 8 * _PINNED_ROUNDING)
        else:  # a checkpoint is written from a copy in host memory
            terms["Adam's copy"] = trainers * state["Adam"]
        if self.takes_turns:
            terms["weights"] = trainers * (state["weights"] * _PINNED_ROUNDING + state.get("reference", 0))
        return terms

    @property
    def _is_colocated(self) -> bool:
        return self.settings.rollout.engine == "vllm" and self._trainers == self.gpus

    @property
    def _trainers(self) -> int:
        return self.gpus - self.settings.rollout_gpus

    @property
    def _width(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def _process_overhead(self) -> float:
        return _TRAINER_CONTEXT + (_NCCL if self.gpus > 1 else 0)

    @property
    def _engine_weights(self) -> float:
        return float(self.model.parameters * self._width / self.settings.rollout_tp)

    @property
    def _bucket(self) -> float:
        return max(self.model.embedding * self._width, min(self.model.parameters * self._width, BUCKET_BYTES))

    @property
    def _gathered(self) -> float:
        """A tensor in parts and whole, while the one before it is still held."""
        return 3 * self._width * max(self.model.embedding, self.model.block_experts * 2 / 3) * (self._trainers > 1)

    @property
    def _parameters(self) -> float:
        """Counts the parameters of one rank on the last pipeline stage."""
        model, tp, pp, ep = self.model, self.settings.tp, self.settings.pp, self.settings.ep
        blocks = model.layers / pp * (model.block_without_experts / tp + model.block_experts / ep)
        return float(blocks + model.embedding / tp * (1 if model.tied or pp > 1 else 2))

    @property
    def _adam_parameters(self) -> float:
        return self.model.parameters / self._trainers

    @property
    def _largest_parameter(self) -> float:
        return float(max(self.model.embedding / self.settings.tp, self.model.block_experts * 2 / 3 / self.settings.ep))

    def _training(self, engine: float) -> Terms:
        trainer = self.trainer()
        overhead = self._process_overhead + _FRAGMENTATION * sum(trainer.values())
        return trainer | ({"vLLM": engine} if engine else {}) | {"overhead": overhead}

    def _trainer_state(self) -> Terms:
        gradient_width = 4 if self.settings.grad_dtype == "fp32" else self._width
        state = {"weights": self._parameters * self._width, "gradients": self._parameters * gradient_width}
        if self.settings.kl_coef:
            state["reference"] = state["weights"]
        if self.settings.optimizer == "adam":  # fp32 weights are their own master copy
            state["Adam"] = self._adam_parameters * (8 if self._width == 4 else 12)
        return state

    def _update_peak(self) -> float:
        """Adam on the GPU wants fp32 gradients, and clipping copies one tensor at a time."""
        widened = self.settings.optimizer == "adam" and self.settings.grad_dtype == "bf16" and self._width == 2
        return 4 * (self._adam_parameters * widened + self._largest_parameter)

    def _backward_peak(self) -> float:
        """Assumes the longest micro-batch that the settings allow. A pipeline's first stage holds `pp` of them."""
        model, settings, tp = self.model, self.settings, self.settings.tp
        length = settings.max_prompt_len + settings.max_response_len
        replicas = max(self._trainers // (tp * settings.pp), 1)
        tokens = min(settings.max_tokens_per_gpu, math.ceil(settings.global_batch_size / replicas) * length)
        block, block_backward = (tokens * self._width * each / tp for each in self._block_numbers())
        weight_gradient = self._largest_parameter * self._width
        if not settings.recompute:
            return model.layers * block + max(self._head(tokens), block_backward + weight_gradient)
        inputs = model.layers * tokens * model.hidden * self._width / tp
        return float(inputs + max(self._head(tokens), block + block_backward + weight_gradient))

    def _block_numbers(self) -> tuple[float, float]:
        """Counts, per token, the activations that a block keeps, and those that the backward pass adds briefly."""
        model = self.model
        attention = 2 * model.hidden + model.qkv_width * (1 + model.family.qk_norm) + model.heads * model.head_size
        if not model.experts:
            return attention + 2 * model.hidden + 3 * model.inner, 3 * model.inner
        routed = model.experts_per_token * (model.hidden + 3 * model.inner)
        return attention + 2 * model.hidden + routed, model.experts_per_token * 2 * model.hidden

    def _head(self, tokens: int) -> float:
        settings, width = self.settings, self._width
        logits, head = tokens * self.model.vocabulary / settings.tp, self.model.embedding / settings.tp
        rows = tokens * self.model.hidden * (3 * width + 4)
        if settings.logp == "native":
            return float(rows + logits * (2 * width + 4 + 12 * bool(settings.entropy_coef)) + head * width)
        if not Objective.of(settings).has_fused_loss:
            return float(rows + (logits * width if logits * width <= self.gpu_bytes / 4 else _LEAN_KERNEL))
        return float(
            rows + (logits * width if logits * width <= _FUSED_LOSS_BUDGET else _FUSED_LOSS_BUDGET + head * width)
        )
