"""Typed settings. `make generate` writes this file from config/schemas/, which also explains each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from rollcall.spec.typed import Typed


class RlDataMix(Typed):
    path: str
    name: str | None = None
    weight: float = 1.0
    reward: str | None = None
    subset: str | None = None
    split: str | None = None
    prompt_key: str | None = None
    answer_key: str | None = None
    system_prompt: str | None = None


RlDataLongPrompts = Literal["drop"]


class RlData(Typed):
    path: str | None = None
    mix: Sequence[RlDataMix] | None = None
    subset: str | None = None
    split: str = "train"
    prompt_key: str = "prompt"
    answer_key: str = "answer"
    system_prompt: str | None = None
    long_prompts: RlDataLongPrompts | None = None
    shuffle: bool = True
    nested: ClassVar = {"mix": RlDataMix}


RlModelConfigRopeScalingRopeType = Literal["default", "linear", "yarn"]


class RlModelConfigRopeScaling(Typed):
    rope_type: RlModelConfigRopeScalingRopeType
    factor: float | None = None
    original_max_position_embeddings: int | None = None


class RlModelConfig(Typed):
    max_position_embeddings: int | None = None
    rope_theta: float | None = None
    rope_scaling: RlModelConfigRopeScaling | None = None
    rms_norm_eps: float | None = None
    nested: ClassVar = {"rope_scaling": RlModelConfigRopeScaling}


class RlToolCalls(Typed):
    max_rounds: int = 8
    timeout: float = 60
    concurrency: int = 64


class RlEnvironment(Typed):
    class_: str
    args: Mapping[str, Any] | None = None
    max_turns: int = 8
    max_turn_len: int | None = None
    timeout: float = 600
    concurrency: int = 64


RlOnFailure = Literal["stop", "skip"]


class RlLora(Typed):
    rank: int
    alpha: float = 32


RlLrScheduleDecay = Literal["none", "linear", "cosine"]


class RlLrSchedule(Typed):
    warm_up: int = 0
    decay: RlLrScheduleDecay = "none"
    steps: int | None = None
    min_lr: float = 0.0


class RlAdamBetas(Typed):
    first: float = 0.9
    second: float = 0.999


RlAlgorithm = Literal["grpo", "dr-grpo", "gspo", "rloo", "cispo", "distill", "sft"]

RlLossAveraging = Literal["token", "sequence"]

RlImportanceCorrection = Literal["truncated", "masked"]

RlStopOn = Literal["reward-collapsed", "no-updates", "replies-cut", "rewards-failing", "logprob-gap-growing"]


class RlEvalData(Typed):
    path: str
    subset: str | None = None
    split: str = "test"
    prompt_key: str | None = None
    answer_key: str | None = None
    system_prompt: str | None = None


class RlEvalSetsData(Typed):
    path: str
    subset: str | None = None
    split: str = "test"
    prompt_key: str | None = None
    answer_key: str | None = None
    system_prompt: str | None = None


class RlEvalSets(Typed):
    data: RlEvalSetsData | None = None
    reward: str | None = None
    max_prompts: int | None = None
    samples_per_prompt: int | None = None
    pass_at: Sequence[int] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_prompt_len: int | None = None
    max_response_len: int | None = None
    nested: ClassVar = {"data": RlEvalSetsData}


RlEvalTrainedProblems = Literal["drop", "allow"]


class RlEval(Typed):
    data: RlEvalData | None = None
    sets: Mapping[str, RlEvalSets] | None = None
    max_prompt_len: int | None = None
    max_response_len: int | None = None
    pass_at: Sequence[int] | None = None
    interval: int = 0
    before_training: bool = True
    max_prompts: int | None = None
    samples_per_prompt: int = 1
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    bad_words: Sequence[str] | None = None
    reward: str | None = None
    trained_problems: RlEvalTrainedProblems | None = None
    nested: ClassVar = {"data": RlEvalData}
    named: ClassVar = {"sets": RlEvalSets}


RlGradDtype = Literal["fp32", "bf16"]

RlOptimizer = Literal["adam", "cpu-adam"]

RlLogp = Literal["native", "fused"]

RlRolloutEngine = Literal["vllm", "embedded", "none"]

RlRolloutOffload = Literal["auto", "always", "never"]

RlRolloutRouter = Literal["direct", "cache_aware", "consistent_hash", "power_of_two", "round_robin", "random"]

RlRolloutRouterProgram = Literal["vllm-router", "smg"]


class RlRollout(Typed):
    engine: RlRolloutEngine = "vllm"
    gpu_memory_utilization: float = 0.4
    prefill_engines: int | None = None
    enforce_eager: bool = False
    offload: RlRolloutOffload = "auto"
    router: RlRolloutRouter = "direct"
    router_program: RlRolloutRouterProgram = "vllm-router"
    router_args: Sequence[str] = ()
    logprob_samples: int = 32
    cache_salt: str | None = None
    extra_args: Sequence[str] = ()


class RlSettings(Typed):
    data: RlData
    model_config: RlModelConfig = RlModelConfig({})
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    reward: str = "math"
    rewards: Mapping[str, Any] | None = None
    reward_args: Mapping[str, Any] | None = None
    reward_concurrency: int | None = None
    reward_timeout: float = 600
    tools: str | None = None
    tool_calls: RlToolCalls = RlToolCalls({})
    environment: RlEnvironment | None = None
    on_failure: RlOnFailure = "stop"
    model: str | None = None
    image: str | None = None
    from_: str | None = None
    steps: int = 100
    epochs: float | None = None
    prompts_per_step: int = 8
    samples_per_prompt: int = 8
    resample_tied: int = 0
    resample_on: str | None = None
    max_staleness: int = 0
    overlap: bool = False
    global_batch_size: int
    max_tokens_per_gpu: int = 8192
    max_prompt_len: int = 1024
    max_response_len: int = 1024
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    seed: int = 0
    lr: float = 1e-06
    lora: RlLora | None = None
    lr_schedule: RlLrSchedule = RlLrSchedule({})
    adam_betas: RlAdamBetas = RlAdamBetas({})
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    clip_low: float = 0.2
    clip_high: float = 0.28
    dual_clip: float | None = None
    algorithm: RlAlgorithm = "grpo"
    teacher: str | None = None
    loss: str | None = None
    loss_args: Mapping[str, Any] | None = None
    mask_truncated: bool = False
    loss_averaging: RlLossAveraging = "token"
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    importance_cap: float = 0.0
    importance_correction: RlImportanceCorrection = "truncated"
    importance_floor: float = 0.0
    max_logprob_gap: float = 0.15
    stop_on: Sequence[RlStopOn] = ()
    routing_replay: bool = False
    recompute: bool = False
    eval: RlEval = RlEval({})
    grad_dtype: RlGradDtype = "fp32"
    optimizer: RlOptimizer = "adam"
    logp: RlLogp = "fused"
    logp_strict: bool = True
    fixed_samples: bool | None = None
    save_interval: int = 50
    save_minutes: float | None = None
    keep_checkpoints: int = 2
    gpus: int
    cpu_ranks: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    cp: int = 1
    rollout_gpus: int = 0
    rollout_tp: int = 1
    rollout: RlRollout = RlRollout({})
    variables: Mapping[str, Any] | None = None
    nested: ClassVar = {
        "data": RlData,
        "model-config": RlModelConfig,
        "tool-calls": RlToolCalls,
        "environment": RlEnvironment,
        "lora": RlLora,
        "lr-schedule": RlLrSchedule,
        "adam-betas": RlAdamBetas,
        "eval": RlEval,
        "rollout": RlRollout,
    }


class ReplayData(Typed):
    path: str
    subset: str | None = None
    split: str = "train"
    prompt_key: str = "prompt"
    answer_key: str = "answer"
    system_prompt: str | None = None


ReplayRouter = Literal["direct", "cache_aware", "consistent_hash", "round_robin", "random", "power_of_two"]


class ReplayServer(Typed):
    gpu_memory_utilization: float | None = None
    enforce_eager: bool | None = None
    extra_args: Sequence[str] | None = None


class ReplaySettings(Typed):
    model: str | None = None
    image: str | None = None
    data: ReplayData
    rows_per_session: int = 1
    sessions: int | None = None
    reward: str = "math"
    max_response_len: int = 256
    conc: int = 16
    repeat: int = 0
    router: ReplayRouter = "direct"
    engines: int = 2
    tp: int = 1
    gpus: int
    model_revision: str | None = None
    server: ReplayServer | None = None
    variables: Mapping[str, Any] | None = None
    nested: ClassVar = {"data": ReplayData, "server": ReplayServer}


class ServingServer(Typed):
    gpu_memory_utilization: float | None = None
    enforce_eager: bool | None = None
    extra_args: Sequence[str] | None = None


ServingSpecDecoding = Literal["none", "mtp", "draft_model"]


class ServingRouter(Typed):
    name: str
    version: str


class ServingPrefill(Typed):
    num_worker: int
    tp: int
    pp: int = 1
    ep: int = 1
    dp_attn: bool = False
    dcp_size: int = 1
    pcp_size: int = 1
    hardware: str | None = None
    additional_settings: Sequence[str] = ()


class ServingDecode(Typed):
    num_worker: int
    tp: int
    pp: int = 1
    ep: int = 1
    dp_attn: bool = False
    dcp_size: int = 1
    pcp_size: int = 1
    hardware: str | None = None
    additional_settings: Sequence[str] = ()


ServingKvOffloading = Literal["none", "dram"]


class ServingKvOffloadBackend(Typed):
    name: str
    version: str | None = None


class ServingSettings(Typed):
    isl: int | None = None
    osl: int | None = None
    script: str | None = None
    workspace: bool | None = None
    model_revision: str | None = None
    server: ServingServer | None = None
    requests_per_conc: int | None = None
    spec_tokens: int | None = None
    draft_model: str | None = None
    tp: int | None = None
    pp: int = 1
    ep: int = 1
    dp_attn: bool = False
    dcp_size: int = 1
    pcp_size: int = 1
    spec_decoding: ServingSpecDecoding = "none"
    router: ServingRouter | None = None
    kv_p2p_transfer: str | None = None
    variables: Mapping[str, Any] | None = None
    prefill: ServingPrefill | None = None
    decode: ServingDecode | None = None
    trace_source: str | None = None
    dram_utilization: float | None = None
    kv_offloading: ServingKvOffloading = "none"
    kv_offload_backend: ServingKvOffloadBackend | None = None
    conc: int | Sequence[int]
    nested: ClassVar = {
        "server": ServingServer,
        "router": ServingRouter,
        "prefill": ServingPrefill,
        "decode": ServingDecode,
        "kv-offload-backend": ServingKvOffloadBackend,
    }


class FixedLengthsServer(Typed):
    gpu_memory_utilization: float | None = None
    enforce_eager: bool | None = None
    extra_args: Sequence[str] | None = None


FixedLengthsSpecDecoding = Literal["none", "mtp", "draft_model"]


class FixedLengthsRouter(Typed):
    name: str
    version: str


class FixedLengthsSettings(Typed):
    isl: int
    osl: int
    script: str | None = None
    workspace: bool | None = None
    model_revision: str | None = None
    server: FixedLengthsServer | None = None
    requests_per_conc: int | None = None
    spec_tokens: int | None = None
    draft_model: str | None = None
    tp: int
    pp: int = 1
    ep: int = 1
    dp_attn: bool = False
    dcp_size: int = 1
    pcp_size: int = 1
    spec_decoding: FixedLengthsSpecDecoding = "none"
    router: FixedLengthsRouter | None = None
    kv_p2p_transfer: str | None = None
    variables: Mapping[str, Any] | None = None
    conc: int
    nested: ClassVar = {"server": FixedLengthsServer, "router": FixedLengthsRouter}


GateKind = Literal["kernel", "metrics", "paired"]

GateRequireIs = Literal["lower", "higher", "not-higher", "not-lower", "at-most", "at-least"]


class GateRequire(Typed):
    metric: str
    is_: GateRequireIs
    by: float | str | None = None
    limit: float | None = None


class GateSettings(Typed):
    kind: GateKind
    min_gain: str | None = None
    min_steps: int | None = None
    warm_up: int | None = None
    last: int | None = None
    require: Sequence[GateRequire] | None = None
    baseline: Mapping[str, Any]
    candidate: Mapping[str, Any]
    nested: ClassVar = {"require": GateRequire}


HalvingBest = Literal["highest", "lowest"]


class HalvingSettings(Typed):
    metric: str = "eval/reward_mean"
    at: Sequence[int]
    keep: float = 0.5
    best: HalvingBest = "highest"


RunnerExecutor = Literal["local", "slurm"]

RunnerArch = Literal["x86_64", "aarch64"]

RunnerGpuRequest = Literal["gres", "gpus-per-node", "gpus"]

RunnerMonitoringListen = Literal["none", "loopback", "node"]

RunnerMonitoringWandbMode = Literal["online", "offline"]


class RunnerMonitoringWandb(Typed):
    project: str
    entity: str | None = None
    mode: RunnerMonitoringWandbMode | None = None


class RunnerMonitoring(Typed):
    listen: RunnerMonitoringListen | None = None
    tensorboard: bool = False
    wandb: RunnerMonitoringWandb | None = None
    nested: ClassVar = {"wandb": RunnerMonitoringWandb}


class RunnerSettings(Typed):
    executor: RunnerExecutor
    launcher: str
    setup: str | None = None
    on_sweep_end: str | None = None
    python: str | None = None
    arch: RunnerArch = "x86_64"
    gpus_per_node: int = 0
    gpu_memory_gib: float | None = None
    cpus_per_node: int | None = None
    host_memory_gib: float | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gres: str = "gpu"
    gpu_request: RunnerGpuRequest = "gres"
    time_limit_minutes: int = 240
    stall_minutes: float = 20
    max_parallel: int | None = None
    max_submit: int | None = None
    gpu_hour_budget: float | None = None
    cache_dir: str | None = None
    import_partition: str | None = None
    mounts: Sequence[str] = ()
    env: Sequence[str] = ()
    variables: Mapping[str, Any] = {}
    private_network: bool = True
    monitoring: RunnerMonitoring = RunnerMonitoring({})
    sbatch: Mapping[str, Any] = {}
    nested: ClassVar = {"monitoring": RunnerMonitoring}


class PolicySettings(Typed):
    model_prefixes: Sequence[str] = ()
    registries: Sequence[str] = ()
    watched_files: Sequence[str] = ()
    severities: Mapping[str, Literal["blocking", "warning", "info", "off"]] = {}
    default_branch: str | None = None


RlKey = Literal[
    "data",
    "data.path",
    "data.mix",
    "data.subset",
    "data.split",
    "data.prompt-key",
    "data.answer-key",
    "data.system-prompt",
    "data.long-prompts",
    "data.shuffle",
    "model-config",
    "model-config.max_position_embeddings",
    "model-config.rope_theta",
    "model-config.rope_scaling",
    "model-config.rope_scaling.rope_type",
    "model-config.rope_scaling.factor",
    "model-config.rope_scaling.original_max_position_embeddings",
    "model-config.rms_norm_eps",
    "chat-template",
    "chat-template-kwargs",
    "reward",
    "rewards",
    "reward-args",
    "reward-concurrency",
    "reward-timeout",
    "tools",
    "tool-calls",
    "tool-calls.max-rounds",
    "tool-calls.timeout",
    "tool-calls.concurrency",
    "environment",
    "environment.class",
    "environment.args",
    "environment.max-turns",
    "environment.max-turn-len",
    "environment.timeout",
    "environment.concurrency",
    "on-failure",
    "model",
    "image",
    "from",
    "steps",
    "epochs",
    "prompts-per-step",
    "samples-per-prompt",
    "resample-tied",
    "resample-on",
    "max-staleness",
    "overlap",
    "global-batch-size",
    "max-tokens-per-gpu",
    "max-prompt-len",
    "max-response-len",
    "temperature",
    "top-p",
    "top-k",
    "stop",
    "stop-token-ids",
    "bad-words",
    "seed",
    "lr",
    "lora",
    "lora.rank",
    "lora.alpha",
    "lr-schedule",
    "lr-schedule.warm-up",
    "lr-schedule.decay",
    "lr-schedule.steps",
    "lr-schedule.min-lr",
    "adam-betas",
    "adam-betas.first",
    "adam-betas.second",
    "weight-decay",
    "max-grad-norm",
    "clip-low",
    "clip-high",
    "dual-clip",
    "algorithm",
    "teacher",
    "loss",
    "loss-args",
    "mask-truncated",
    "loss-averaging",
    "kl-coef",
    "entropy-coef",
    "importance-cap",
    "importance-correction",
    "importance-floor",
    "max-logprob-gap",
    "stop-on",
    "routing-replay",
    "recompute",
    "eval",
    "eval.data",
    "eval.data.path",
    "eval.data.subset",
    "eval.data.split",
    "eval.data.prompt-key",
    "eval.data.answer-key",
    "eval.data.system-prompt",
    "eval.sets",
    "eval.max-prompt-len",
    "eval.max-response-len",
    "eval.pass-at",
    "eval.interval",
    "eval.before-training",
    "eval.max-prompts",
    "eval.samples-per-prompt",
    "eval.temperature",
    "eval.top-p",
    "eval.top-k",
    "eval.bad-words",
    "eval.reward",
    "eval.trained-problems",
    "grad-dtype",
    "optimizer",
    "logp",
    "logp-strict",
    "fixed-samples",
    "save-interval",
    "save-minutes",
    "keep-checkpoints",
    "gpus",
    "cpu-ranks",
    "tp",
    "pp",
    "ep",
    "cp",
    "rollout-gpus",
    "rollout-tp",
    "rollout",
    "rollout.engine",
    "rollout.gpu-memory-utilization",
    "rollout.prefill-engines",
    "rollout.enforce-eager",
    "rollout.offload",
    "rollout.router",
    "rollout.router-program",
    "rollout.router-args",
    "rollout.logprob-samples",
    "rollout.cache-salt",
    "rollout.extra-args",
    "variables",
]

ReplayKey = Literal[
    "model",
    "image",
    "data",
    "data.path",
    "data.subset",
    "data.split",
    "data.prompt-key",
    "data.answer-key",
    "data.system-prompt",
    "rows-per-session",
    "sessions",
    "reward",
    "max-response-len",
    "conc",
    "repeat",
    "router",
    "engines",
    "tp",
    "gpus",
    "model-revision",
    "server",
    "server.gpu-memory-utilization",
    "server.enforce-eager",
    "server.extra-args",
    "variables",
]

ServingKey = Literal[
    "isl",
    "osl",
    "script",
    "workspace",
    "model-revision",
    "server",
    "server.gpu-memory-utilization",
    "server.enforce-eager",
    "server.extra-args",
    "requests-per-conc",
    "spec-tokens",
    "draft-model",
    "tp",
    "pp",
    "ep",
    "dp-attn",
    "dcp-size",
    "pcp-size",
    "spec-decoding",
    "router",
    "router.name",
    "router.version",
    "kv-p2p-transfer",
    "variables",
    "prefill",
    "prefill.num-worker",
    "prefill.tp",
    "prefill.pp",
    "prefill.ep",
    "prefill.dp-attn",
    "prefill.dcp-size",
    "prefill.pcp-size",
    "prefill.hardware",
    "prefill.additional-settings",
    "decode",
    "decode.num-worker",
    "decode.tp",
    "decode.pp",
    "decode.ep",
    "decode.dp-attn",
    "decode.dcp-size",
    "decode.pcp-size",
    "decode.hardware",
    "decode.additional-settings",
    "trace-source",
    "dram-utilization",
    "kv-offloading",
    "kv-offload-backend",
    "kv-offload-backend.name",
    "kv-offload-backend.version",
    "conc",
]

EntryKey = Literal[
    "image",
    "model",
    "model-prefix",
    "runner",
    "precision",
    "framework",
    "multinode",
    "disagg",
    "router",
    "kv-p2p-transfer",
    "scenarios",
    "seq-len-configs",
]

SettingKey = Literal[RlKey, ReplayKey, ServingKey]

DATA_PLACES: tuple[tuple[str, ...], ...] = (
    ("data",),
    ("data", "mix", "*"),
    ("eval", "data"),
    ("eval", "sets", "*", "data"),
)
