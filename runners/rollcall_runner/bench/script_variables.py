"""Gives a benchmark script the variables that InferenceX's workflow would."""

from __future__ import annotations

import json
import os
from typing import Any

from rollcall.fit.serving_limits import pools_of
from rollcall.spec import JobSpec
from rollcall.spec.hub_cache import hub_cache
from rollcall.spec.serving import workspace_in
from rollcall.spec.settings import RunnerSettings, ServingKey, ServingSettings
from rollcall_runner.bench.bench_result import RESULT_NAME

# These are only defaults, which `variables` may replace. The others say what the job is.
ADJUSTABLE = ("MAX_MODEL_LEN", "RANDOM_RANGE_RATIO", "DURATION", "RUN_EVAL", "TOTAL_CPU_DRAM_GB", "HF_HUB_CACHE")
_SHORT_LENGTHS: dict[object, str] = {(1024, 1024): "1k1k", (8192, 1024): "8k1k"}
SPARE_POSITIONS = 256  # InferenceX's margin, which holds a chat template's tokens
_SETTINGS: dict[str, ServingKey] = {
    **{"ISL": "isl", "OSL": "osl", "CONC": "conc", "SPEC_DECODING": "spec-decoding"},
    **{"TP": "tp", "PP_SIZE": "pp", "EP_SIZE": "ep", "DP_ATTENTION": "dp-attn"},
    **{"DCP_SIZE": "dcp-size", "PCP_SIZE": "pcp-size", "KV_P2P_TRANSFER": "kv-p2p-transfer"},
    **{"KV_OFFLOADING": "kv-offloading", "KV_OFFLOAD_BACKEND_METADATA": "kv-offload-backend"},
    **{"ROUTER_METADATA": "router", "TRACE_SOURCE": "trace-source", "DRAM_UTILIZATION": "dram-utilization"},
}


def variables(spec: JobSpec) -> dict[str, str]:
    """Returns the script's environment variables.

    As in InferenceX's workflow, a variable that does not apply is set and empty.
    """
    settings, is_agentic = spec.serving, spec.scenario == "agentic-coding"
    values = {name: spec.setting(setting) for name, setting in _SETTINGS.items()} | {
        "MODEL": spec.model,
        "MODEL_REVISION": spec.model_revision,
        "MODEL_PREFIX": spec.provenance.get("model_prefix"),
        "IMAGE": spec.provenance.get("image"),
        "FRAMEWORK": spec.framework,
        "PRECISION": spec.precision,
        "EXP_NAME": spec.key,
        "MAX_MODEL_LEN": 0 if is_agentic else (settings.isl or 0) + (settings.osl or 0) + SPARE_POSITIONS,
        "RANDOM_RANGE_RATIO": 0.8,
        "SCENARIO_TYPE": spec.scenario,
        "IS_AGENTIC": int(is_agentic),
        "DURATION": 3600 if is_agentic else None,
        "KV_OFFLOAD_BACKEND": spec.setting("kv-offload-backend.name"),
        "TOTAL_CPU_DRAM_GB": int((settings.dram_utilization or 0) * _host_memory_gb(spec)),
        "RESULT_FILENAME": RESULT_NAME,
        **dict.fromkeys(("DISAGG", "RUN_EVAL", "EVAL_ONLY"), False),
    }
    if settings.prefill:
        values |= _of_pools(settings)
    if settings.workspace:
        values |= _of_workspace(spec)
    given = {**RunnerSettings(spec.provenance.get("runner", {})).variables, **(spec.setting("variables") or {})}
    values |= {name: given[name] for name in ADJUSTABLE if name in given}
    return {name: _text(value) for name, value in values.items()}


def _of_workspace(spec: JobSpec) -> dict[str, object]:
    """Returns what InferenceX's workflow sets beyond, or unlike, the variables of any script."""
    settings, place = spec.serving, workspace_in(spec.image)
    if is_agentic := spec.scenario == "agentic-coding":
        backend = spec.setting("kv-offload-backend.name")
        name = f"tp{settings.tp}_conc{settings.conc}_kv{settings.kv_offloading}{f'-{backend}' if backend else ''}"
        name += "" if settings.spec_decoding == "none" else f"_spec-{settings.spec_decoding}"
    else:
        name = _SHORT_LENGTHS.get((settings.isl, settings.osl), f"{settings.isl}_{settings.osl}")
    return {
        "EXP_NAME": f"{spec.provenance.get('model_prefix')}_{name}",
        "SCENARIO_SUBDIR": "agentic/" if is_agentic else "fixed_seq_len/",
        "RUNNER_TYPE": spec.runner,
        "GPU_COUNT": spec.gpus,
        "DURATION": 3600,
        "RESULT_DIR": f"{place}/results",
        "INFMAX_CONTAINER_WORKSPACE": place,
        "HF_HUB_CACHE": str(hub_cache()),
        "PYTHONDONTWRITEBYTECODE": 1,
    } | ({} if spec.setting("kv-offloading") == "dram" else {"TOTAL_CPU_DRAM_GB": 0})


def _of_pools(settings: ServingSettings) -> dict[str, Any]:
    pools, conc = pools_of(settings), [settings.conc] if isinstance(settings.conc, int) else settings.conc
    values = {
        "CONC_LIST": " ".join(map(str, conc)),
        "CONC": conc[0] if len(conc) == 1 else None,
        "DISAGG": all(pool.num_worker for pool in pools.values()),
    }
    for role, pool in pools.items():
        own = {
            "NUM_WORKERS": pool.num_worker,
            "TP": pool.tp,
            "PP_SIZE": pool.pp,
            "EP": pool.ep,
            "HARDWARE": pool.hardware,
        }
        own |= {"DP_ATTN": pool.dp_attn, "DCP_SIZE": pool.dcp_size, "PCP_SIZE": pool.pcp_size}
        values |= {f"{role.upper()}_{name}": value for name, value in own.items()}
        values |= dict(setting.split("=", 1) for setting in pool.additional_settings)
    return values


def _host_memory_gb(spec: JobSpec) -> float:
    """Returns the job's share of this node's memory, by its share of the GPUs."""
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    per_node = RunnerSettings(spec.provenance.get("runner", {})).gpus_per_node
    return whole * spec.gpus / spec.nodes / per_node if per_node else whole


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)
