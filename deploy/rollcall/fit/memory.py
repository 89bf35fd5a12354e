"""What an `rl` job holds on its fullest GPU in each phase, and on a node's host. All sizes are in bytes.

The terms follow the tensors that the trainer keeps. docs/fit.md compares their sum with measured peaks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rollcall.fit.context_parallel import exchanged_numbers, most_loss_rows
from rollcall.fit.kv_cache import fixed_cache_bytes
from rollcall.fit.lora import MERGE_CHUNK, AdapterCounts
from rollcall.fit.model_shape import ModelShape
from rollcall.spec.algorithms import Objective
from rollcall.spec.eval_sets import longest_sequence
from rollcall.spec.settings import RlSettings

GIB = 2**30
BUCKET_BYTES = 512 * 2**20
EXPORT_SHARD_BYTES = 4 * 10**9
CHECKPOINT_FILE_BYTES = GIB  # or one tensor, if that is larger
HOST_ADAM_CHUNK = 2**26  # parameters that `cpu-adam` moves and updates at once
FIXED_SAMPLE_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)  # of a micro-batch; the kernel gate takes the largest that fits
Terms = dict[str, float]

# Outside PyTorch's count: what CUDA and its libraries hold in each process, NCCL's buffers between GPUs, and blocks
# that the allocator cannot reuse.
_ENGINE_CONTEXT, _TRAINER_CONTEXT, _NCCL, _FRAGMENTATION = 1.0 * GIB, 2.5 * GIB, 1.0 * GIB, 0.05
_SLEEPING_ENGINE = 1.5 * GIB
_ENGINE_WORKSPACE = 2 * GIB
# A process on the host holds half as much until it has compiled its kernels. The reserve is for what varies between
# jobs and is not estimated: data, samples, reward workers and NCCL's buffers.
_HOST_PER_PROCESS, _HOST_RESERVE = 3.5 * GIB, 2.5 * GIB
_FUSED_LOSS_BUDGET, _LEAN_KERNEL = 1.5 * GIB, 0.3 * GIB


def may_double(activations: float, room: float) -> bool:
    return 2 * activations <= 0.85 * room


def _largest(terms: Terms) -> Terms:
    return dict([max(terms.items(), key=lambda term: term[1])])


def _fullest(phases: dict[str, Terms]) -> Terms:
    return max(phases.values(), key=lambda terms: sum(terms.values()))


@dataclass(frozen=True)
class Memory:
    model: ModelShape
    settings: RlSettings
    precision: str
    gpu_bytes: float
    teacher: ModelShape | None = None

    @property
    def gpus(self) -> int:
        return self.settings.gpus

    def trainer(self) -> Terms:
        """Estimates the trainer's peak, as `perf/peak_vram_bytes` counts it."""
        return _fullest(self._always_run())

    def trainer_phases(self) -> dict[str, Terms]:
        """Estimates the trainer's tensors in each phase."""
        phases = self._always_run()
        if self.settings.fixed_samples:
            phases["fixed samples"] = phases["start-up"] | {"activations": self._fixed_samples(phases["start-up"])}
        if self.offloads:
            phases["generation"] = {"bucket": self._bucket}
        return {name: terms for name, terms in phases.items() if self._generates or name != "weight sync"}

    def engine_minimum(self) -> Terms:
        """vLLM refuses to start unless its share of the GPU holds this."""
        model, ranks = self.model, self.settings.rollout_tp
        per_token = 2 * model.attention_blocks * math.ceil(model.kv_heads / ranks) * model.head_size * self._width
        cache = per_token * longest_sequence(self.settings)
        return {"weights": self._engine_weights, "one sequence's cache": cache, "workspace": _ENGINE_WORKSPACE}

    @property
    def engine_share(self) -> float:
        return float(self.settings.rollout.gpu_memory_utilization * self.gpu_bytes)

    @property
    def offloads(self) -> bool:
        if not self._is_colocated:
            return False
        if (offload := self.settings.rollout.offload) != "auto":
            return offload == "always"
        # Offloading is slower, but a wrong guess here would end the job.
        return (
            sum(self._with_others(self.trainer(), self._awake_engine - _ENGINE_CONTEXT).values()) > 0.9 * self.gpu_bytes
        )

    def phases(self) -> dict[str, Terms]:
        """Estimates all that the fullest GPU holds in each phase."""
        awake = self._awake_engine
        alone = {"vLLM": awake, "bucket": 2 * self._bucket}  # one bucket to receive in, and one that vLLM reads
        if not self.settings.steps:  # there is no trainer
            embedded: Terms = {"weights": self.model.parameters * self._width}
            engine = alone if self.settings.rollout.engine == "vllm" else embedded
            return {"generation": engine | {"overhead": self._process_overhead}}
        phases = {name: self._with_others(terms, self._idle_engine) for name, terms in self.trainer_phases().items()}
        phases["export"] = self._with_others(self.trainer_phases()["export"], 0)  # the engines are stopped before it
        if self.offloads:
            # All but the weights is still there as a sync begins, and is gone before vLLM's weights come back.
            stays = {"weights": self._trainer_state()["weights"], "bucket": self._bucket + self._gathered}
            later = self._with_others(stays, self._engine_weights + _SLEEPING_ENGINE + self._reloaded)
            phases["weight sync"] = _fullest({"as it begins": phases["start-up"], "later": later})
            phases["generation"]["vLLM"] = awake
        elif self.settings.rollout.engine == "vllm" and not self._is_colocated:
            phases["generation"] = alone | {"overhead": self._process_overhead}
        return phases

    def host(self, gpus_on_node: int) -> Terms:
        """Gives what a node must have for the job: its fullest phase, and a reserve."""
        return _fullest(self.host_phases(gpus_on_node)) | {"reserve": _HOST_RESERVE * self._processes(gpus_on_node)}

    def host_phases(self, gpus_on_node: int) -> dict[str, Terms]:
        state, trainers = self._trainer_state(), min(gpus_on_node, self._trainers)
        first: Terms = {"processes": _HOST_PER_PROCESS * self._processes(gpus_on_node)}
        if not self.settings.steps:
            return {"generation": first}
        if self.settings.optimizer == "cpu-adam":
            first["Adam"] = trainers * (12 * self._adam_parameters + 4 * HOST_ADAM_CHUNK)
        later = dict(first)
        if self.offloads:  # PyTorch rounds each pinned buffer up to a power of two
            pinned = sum(2 ** math.ceil(math.log2(count * self._width)) for count in self._trained if count)
            later["weights"] = trainers * (pinned + self._frozen * self._width)
        # Each of a rank's two threads holds the file that it writes, and for a moment the last tensor before it.
        held = 2 * (max(CHECKPOINT_FILE_BYTES, 4 * self._largest_parameter) + 4 * self._largest_parameter)
        copied = trainers * min(held, sum(self._trained) * self._width + 12 * self._adam_parameters)
        moved = state.get("Adam", 0) + state.get("reference", 0) + state.get("teacher", 0)
        offloaded = trainers * moved * self.offloads
        idle = later | ({"offloaded": offloaded} if offloaded else {})
        shards = min(EXPORT_SHARD_BYTES + self.model.embedding * self._width, self.model.parameters * self._width)
        shards = max(shards, 2 * 4 * self._adapters.exported) if self._adapters else shards
        fresh = first | {"processes": first["processes"] / 2}
        phases = {"start-up": fresh, "fixed samples": first, "training": later, "weight sync": idle, "generation": idle}
        if self._saves:
            phases |= {"save": later | {"checkpoint": copied}, "resume": fresh | {"checkpoint": copied}}
        without_engines = _HOST_PER_PROCESS * (1 + gpus_on_node)  # they are stopped before the export
        return phases | {"export": later | {"processes": without_engines, "export": shards}}

    def _always_run(self) -> dict[str, Terms]:
        """Gives the trainer's tensors in the phases of every job, if it keeps its state on the GPU."""
        model, state, bucket = self.model, self._trainer_state(), {"bucket": self._bucket}
        gathered = {"gathered weights": self._gathered} if self._gathered else {}
        training = {"activations": max(self._backward_peak(), self._teachers_pass()), "update": self._update_peak()}
        added = {"start-up": {}, "training": _largest(training), "weight sync": gathered, "export": gathered}
        if self._saves:  # at a resume, Megatron joins the gate's and the up projection's weights in a copy
            columns = self.settings.lora.rank if self.settings.lora else model.hidden
            gate_and_up = 0 if model.experts else model.layers / self.settings.pp * 2 * columns * model.inner
            joined = {"copies": gate_and_up / self.settings.tp * self._width} if gate_and_up else {}
            added |= {"save": {}, "resume": joined}
        return {name: state | terms | bucket for name, terms in added.items()}

    @property
    def _idle_engine(self) -> float:
        """Gives what vLLM holds on a trainer's GPU while the trainer works."""
        if self.offloads:
            return _SLEEPING_ENGINE
        return self._awake_engine if self._is_colocated else 0

    @property
    def _awake_engine(self) -> float:
        if not (cache := fixed_cache_bytes(self.settings.rollout.extra_args)):
            return self.engine_share + _ENGINE_CONTEXT
        return self._engine_weights + cache + _SLEEPING_ENGINE + max(_ENGINE_WORKSPACE, self._reloaded)

    @property
    def _reloaded(self) -> float:
        """Gives what vLLM needs to reload its largest layer: the tensors as they come, and the layer that it builds."""
        return 2 * max(self.model.embedding, self.model.block_experts) * self._width / self.settings.rollout_tp

    def _processes(self, gpus_on_node: int) -> int:
        return 1 + (1 + self._generates) * gpus_on_node

    @property
    def _generates(self) -> bool:
        return self.settings.rollout.engine != "none"

    @property
    def _saves(self) -> bool:
        return self.settings.save_interval > 0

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
        if not self._generates:
            return 0
        return max(self.model.embedding * self._width, min(self.model.parameters * self._width, BUCKET_BYTES))

    @property
    def _gathered(self) -> float:
        """A tensor in parts and whole, while the one before it is still held. Adapters are first merged into a copy."""
        model = self.model
        gathered = 3 * self._width * max(model.embedding, model.block_experts * 2 / 3) * (self._trainers > 1)
        if not self._adapters:
            return gathered
        largest = max(model.hidden * max(model.dense_inner, model.qkv_width), model.block_experts / 3)
        return max(gathered, 2 * self._width * largest + 3 * 4 * min(largest, MERGE_CHUNK))

    @property
    def _parameters(self) -> float:
        return sum(self._dense_and_experts)

    @property
    def _dense_and_experts(self) -> tuple[float, float]:
        """Counts the parameters in the two buffers of one rank on the last pipeline stage."""
        model, tp, pp, ep = self.model, self.settings.tp, self.settings.pp, self.settings.ep
        embeddings = model.embedding * (1 if model.tied or pp > 1 else 2)
        dense = (model.layers / pp * model.block_without_experts + embeddings) / tp
        experts = min(model.layers / pp, model.expert_blocks) * model.block_experts / ep
        return (dense + experts, 0) if tp == ep == 1 else (dense, experts)

    @property
    def _adapters(self) -> AdapterCounts | None:
        return AdapterCounts.of(self.model, lora.rank, self.settings.tp) if (lora := self.settings.lora) else None

    @property
    def _frozen(self) -> float:
        return self._parameters if self.settings.lora else 0

    @property
    def _trained(self) -> tuple[float, float]:
        """Counts those of `_dense_and_experts` that have gradients, or their adapters."""
        if not (adapters := self._adapters):
            return self._dense_and_experts
        blocks = min(self.model.layers / self.settings.pp, self.model.expert_blocks)
        dense, experts = adapters.dense / self.settings.pp, blocks * adapters.block_experts / self.settings.ep
        return (dense + experts, 0) if self.settings.tp == self.settings.ep == 1 else (dense, experts)

    @property
    def _adam_parameters(self) -> float:
        if not (adapters := self._adapters):
            return self.model.parameters / self._trainers
        return (adapters.dense * self.settings.tp + adapters.block_experts * self.model.expert_blocks) / self._trainers

    @property
    def _largest_parameter(self) -> float:
        """Counts the largest that trains. A block's adapters stand in for the largest of them."""
        if adapters := self._adapters:
            return max(adapters.dense / self.model.layers, adapters.block_experts / self.settings.ep)
        return float(max(self.model.embedding / self.settings.tp, self.model.block_experts * 2 / 3 / self.settings.ep))

    def _fixed_samples(self, resident: Terms) -> float:
        """Gives the `native` path's activations, for the largest share of a micro-batch that the gate would take."""
        native = replace(self, settings=RlSettings({**self.settings.mapping, "logp": "native"}))
        room = self.gpu_bytes - sum(resident.values()) - self._idle_engine - self._process_overhead
        for share in FIXED_SAMPLE_SHARES:
            if not may_double(activations := native._backward_peak(share), room):
                break
        return activations

    def _with_others(self, trainer: Terms, engine: float) -> Terms:
        overhead = self._process_overhead + _FRAGMENTATION * sum(trainer.values())
        return trainer | ({"vLLM": engine} if engine else {}) | {"overhead": overhead}

    def _trainer_state(self) -> Terms:
        gradient_width = 4 if self.settings.grad_dtype == "fp32" else self._width
        trained = sum(self._trained)
        state = {"weights": (self._frozen + trained) * self._width, "gradients": trained * gradient_width}
        if self.settings.kl_coef and not self.settings.lora:
            state["reference"] = state["weights"]
        if self.teacher:
            state["teacher"] = replace(self, model=self.teacher)._parameters * self._width
        if self.settings.optimizer == "adam":  # fp32 weights are their own master copy
            state["Adam"] = self._adam_parameters * (8 if self._width == 4 else 12)
        return state

    def _teachers_pass(self) -> float:
        """The teacher keeps nothing for a backward pass, so it holds one block's activations at a time."""
        if not self.teacher:
            return 0
        numbers, _ = replace(self, model=self.teacher)._block_numbers()
        return self.settings.max_tokens_per_gpu * self._width * numbers / self.settings.tp

    def _update_peak(self) -> float:
        """Clipping copies one tensor at a time."""
        return 4 * self._largest_parameter

    def _backward_peak(self, share: float = 1) -> float:
        """Assumes that share of the longest micro-batch allowed. A pipeline's first stage holds `pp` of them."""
        model, settings, tp = self.model, self.settings, self.settings.tp
        length = settings.max_prompt_len + settings.max_response_len
        samples = math.ceil(settings.global_batch_size / max(self._trainers // (tp * settings.pp * settings.cp), 1))
        tokens = share * min(settings.max_tokens_per_gpu, samples * length / settings.cp)
        gathered = 3 * settings.cp * tokens * model.hidden * self._width * (settings.cp > 1)  # the last hidden states
        head = self._head(most_loss_rows(settings, tokens)) + gathered
        block, block_backward = (tokens * self._width * each / tp for each in self._block_numbers())
        block_backward = max(block_backward, tokens * 4 * model.delta_rule_activations / tp)
        weight_gradient = self._largest_parameter * self._width
        if not settings.recompute:
            return model.layers * block + max(head, block_backward + weight_gradient)
        inputs = model.layers * tokens * model.hidden * self._width / tp
        return float(inputs + max(head, block + block_backward + weight_gradient))

    def _block_numbers(self) -> tuple[float, float]:
        """Counts, per token, the activations that a block keeps, and those that the backward pass adds briefly."""
        model = self.model
        attention = 2 * model.hidden + model.attention_activations
        attention += exchanged_numbers(model, self.settings)
        if lora := self.settings.lora:  # each projection's A x, which a `tp` rank has for all tokens
            attention += lora.rank * (8 * self.settings.tp + 2 * model.experts_per_token)
        if not model.experts:
            return attention + 2 * model.hidden + 3 * model.inner, 3 * model.inner
        routed = model.experts_per_token * (model.hidden + 3 * model.inner)
        return (
            attention + 2 * model.hidden + routed + 3 * model.shared_inner,
            model.experts_per_token * (3 if lora else 2) * model.hidden,
        )

    def _head(self, tokens: float) -> float:
        settings, width = self.settings, self._width
        logits = tokens * self.model.vocabulary / settings.tp
        head = 0 if settings.lora else self.model.embedding / settings.tp  # of its gradient
        rows = tokens * self.model.hidden * (3 * width + 4)
        if settings.logp == "native":
            return float(rows + logits * (2 * width + 4 + 12 * bool(settings.entropy_coef)) + head * width)
        if not Objective.of(settings).has_fused_loss:
            return float(rows + (logits * width if logits * width <= self.gpu_bytes / 4 else _LEAN_KERNEL))
        own_sum = head * width * (settings.grad_dtype == "bf16")  # chunks add straight to fp32 gradients
        return float(rows + (logits * width if logits * width <= _FUSED_LOSS_BUDGET else _FUSED_LOSS_BUDGET + own_sum))
