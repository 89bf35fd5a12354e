"""Runs the user's benchmark script under InferenceX's variables."""

from __future__ import annotations

import json
import os
import socket
from pathlib import Path
from typing import Any

from rollcall.fit.serving_limits import pools_of
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.settings import RunnerSettings, ServingKey, ServingSettings
from rollcall_runner.bench.bench_result import RESULT_NAME, record_result, result_folder
from rollcall_runner.bench.program import run_beside, run_program
from rollcall_runner.bench.script_check import check_script

SPARE_POSITIONS = 256  # InferenceX's margin, which holds a chat template's tokens
_SETTINGS: dict[str, ServingKey] = {
    **{"ISL": "isl", "OSL": "osl", "CONC": "conc", "SPEC_DECODING": "spec-decoding"},
    **{"TP": "tp", "PP_SIZE": "pp", "EP_SIZE": "ep", "DP_ATTENTION": "dp-attn"},
    **{"DCP_SIZE": "dcp-size", "PCP_SIZE": "pcp-size", "KV_P2P_TRANSFER": "kv-p2p-transfer"},
    **{"KV_OFFLOADING": "kv-offloading", "KV_OFFLOAD_BACKEND_METADATA": "kv-offload-backend"},
    **{"ROUTER_METADATA": "router", "TRACE_SOURCE": "trace-source", "DRAM_UTILIZATION": "dram-utilization"},
}


def run_script(spec: JobSpec, folder: RunFolder, node: int, first_node: str) -> dict[str, Any]:
    """Every node runs it, and the first one's measures. `first_node` is that node's address."""
    script, project = spec.setting("script"), Path(spec.project_dir)
    check_script(script, project)
    results = result_folder(folder, node)
    place = {"NODE_RANK": node, "NNODES": spec.nodes, "MASTER_ADDR": first_node, "PORT": _free_port()}
    environment = os.environ | variables(spec) | {name: str(value) for name, value in place.items()}
    environment["RESULT_DIR"] = str(results)
    argv = ["env", "-C", str(results), "bash", str(project / script)]
    if node:
        run_beside(f"The script {script}", argv, environment, folder.logs / f"script-{node}.log", folder.result.exists)
        return {}
    run_program(f"The script {script}", argv, environment, folder.logs / "script.log")
    if spec.scenario == "fixed-seq-len":
        return record_result(spec, folder)
    if not any(results.iterdir()):
        raise UserError(f"the script {script} ended without a result. Have it write one into $RESULT_DIR.")
    return {"results": results.name}


def variables(spec: JobSpec) -> dict[str, str]:
    """As in InferenceX's workflow, a variable that does not apply is set and empty."""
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
    return {name: _text(value) for name, value in values.items()}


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


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
