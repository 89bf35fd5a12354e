"""Computes what a job asks Slurm for, and refuses now what would otherwise fail after hours in the queue."""

from __future__ import annotations

import math
import re
from typing import Any

from rollcall.cluster.host import slurm
from rollcall.cluster.host.site import Site
from rollcall.cluster.node.deadline import SHORTEST_LIMIT_MINUTES
from rollcall.cluster.state.batch import Batch
from rollcall.config.runner import Runner
from rollcall.spec import JobSpec, UserError

# Asked for where neither the runner nor Slurm describes a node, as in a dry run on a laptop.
_CPUS_PER_GPU, _MIB_PER_GPU = 8, 64 * 1024
_USABLE_PERCENT = 95  # a site may keep some memory back in ways that Slurm does not show
_LEAST_REAL_MIB = 256  # a node whose memory was never configured reports 1 MiB
_JUDGE_MINUTES = 10
_PLACEMENT = ("constraint", "nodelist", "prefer", "reservation")
# These size or time the batch's own jobs, or send mail about each.
_OF_THE_WORK = re.compile(
    r"gres|gpu|mem|cpus|mincpus|cores|sockets|threads|ntasks|tres|tmp|exclusive|switches|segment|licenses|time-min"
    r"|begin|dependency|hold|mail"
)
_ALTERNATIVES = {
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "cpus-per-task": ("cpus-per-gpu",),
    "gres": ("gpus", "gpus-per-node", "gpus-per-task"),
    "gpus": ("gpus-per-node", "gpus-per-task"),
    "gpus-per-node": ("gpus", "gpus-per-task"),
}


def sbatch_options(runner: Runner, spec: JobSpec, minutes: int, site: Site, host_bytes: float = 0) -> dict[str, Any]:
    """Returns a job's sbatch options. `host_bytes` is the estimate of its host memory on each node."""
    nodes = site.nodes(runner, runner.partition)
    _check_time(runner, spec, minutes, nodes)
    gpus = spec.gpus // spec.nodes
    nodes = [kind for kind in nodes if kind.gpus(runner.gres) >= gpus] or nodes
    cpus, memory_mib = _share_of_node(runner, gpus, nodes)
    memory_mib = _raised_to_estimate(runner, spec, memory_mib, math.ceil(host_bytes / 2**20), nodes)
    options: dict[str, Any] = {
        "partition": runner.partition,
        "account": runner.account,
        "qos": runner.qos,
        "constraint": runner.constraint,
        **gpu_options(runner, gpus, spec.nodes),
        "cpus-per-task": cpus,
        "mem": f"{memory_mib}M" if memory_mib >= _LEAST_REAL_MIB else None,
    }
    for ours, theirs in _ALTERNATIVES.items():
        if any(runner.sbatch.get(name) for name in theirs):
            options.pop(ours, None)
    options |= _extra_options(runner)
    return {name: value for name, value in options.items() if value is not None and value is not False}


def gpu_options(runner: Runner, gpus: int, nodes: int = 1) -> dict[str, str]:
    """Asks for `gpus` on each node, in the form that the site takes."""
    if not gpus:
        return {}
    if runner.gpu_request == "gres":
        return {"gres": f"{runner.gres}:{gpus}"}
    count = gpus * nodes if runner.gpu_request == "gpus" else gpus
    return {runner.gpu_request: ":".join([*runner.gres.split(":")[1:], str(count)])}


def import_options(batch: Batch, site: Site) -> dict[str, Any]:
    nodes = site.nodes(batch.runner, batch.runner.import_partition)
    options = _helper_options(batch) | {
        "cpus-per-task": min([_CPUS_PER_GPU, *(kind.cpus for kind in nodes)]),
        "time": min([60, *(kind.max_minutes for kind in nodes if kind.max_minutes)]),
    }
    memory_mib = min([16 * 1024, *(kind.memory_mib for kind in nodes)])
    takes_memory = memory_mib >= _LEAST_REAL_MIB and batch.runner.sbatch.get("mem") is not False
    return options | ({"mem": f"{memory_mib}M"} if takes_memory else {})


def judge_options(batch: Batch) -> dict[str, Any]:
    """Asks for one CPU for some minutes."""
    options = _helper_options(batch) | ({"mem": "1024M"} if "mem" in batch.sbatch else {})
    return options | {"cpus-per-task": 1, "time": min(_JUDGE_MINUTES, batch.minutes), "requeue": True}


def _helper_options(batch: Batch) -> dict[str, Any]:
    """Returns the batch's options that also hold for a small job, in the partition for the jobs without GPUs."""
    options = {name: value for name, value in batch.sbatch.items() if not _OF_THE_WORK.match(name)}
    if elsewhere := batch.runner.import_partition:
        return {name: value for name, value in options.items() if name not in _PLACEMENT} | {"partition": elsewhere}
    return options


def _share_of_node(runner: Runner, gpus: int, nodes: list[slurm.NodeKind]) -> tuple[int, int]:
    """Returns a job's share of the smallest node's CPUs and MiB. A job without GPUs gets the share of one."""
    shares = max(runner.gpus_per_node, 1)
    declared_mib = int((runner.host_memory_gib or 0) * 1024)
    cpus = min(filter(None, [runner.cpus_per_node, *(kind.cpus for kind in nodes)]), default=_CPUS_PER_GPU * shares)
    usable_mib = [kind.memory_mib * _USABLE_PERCENT // 100 for kind in nodes]
    mib = min(filter(None, [declared_mib, *usable_mib]), default=_MIB_PER_GPU * shares)
    return max(1, cpus * max(gpus, 1) // shares), mib * max(gpus, 1) // shares


def _raised_to_estimate(runner: Runner, spec: JobSpec, mib: int, needed: int, nodes: list[slurm.NodeKind]) -> int:
    largest = max((kind.memory_mib * _USABLE_PERCENT // 100 for kind in nodes), default=needed)
    if mib < _LEAST_REAL_MIB or needed <= mib:
        return mib
    if needed > largest and "mem" not in runner.sbatch:
        raise UserError(
            f"{spec.origin or spec.key}: the job needs about {needed / 1024:.0f} GiB of host memory, but a node of "
            f"runner {runner.name} has {largest / 1024:.0f}. Give the runner that as `host-memory-gib`, and "
            "`rollcall check` names settings that fit."
        )
    return needed


def _check_time(runner: Runner, spec: JobSpec, minutes: int, nodes: list[slurm.NodeKind]) -> None:
    place = spec.origin or spec.key
    if minutes < SHORTEST_LIMIT_MINUTES:
        raise UserError(
            f"{place}: a time limit of {minutes} minute leaves no time to work, since Slurm may send its warning a "
            f"minute early. Give at least {SHORTEST_LIMIT_MINUTES}."
        )
    if nodes and all(kind.max_minutes and kind.max_minutes < minutes for kind in nodes):
        longest = max(kind.max_minutes or 0 for kind in nodes)
        raise UserError(
            f"{place}: the time limit is {minutes} minutes, but partition {nodes[0].partition} of runner {runner.name} "
            f"allows {longest}, so the job would never start. Give {longest}: it is requeued until it is done."
        )


def _extra_options(runner: Runner) -> dict[str, Any]:
    for _, cause in runner.sbatch_faults():  # the rule has reported it, unless the policy turns that off
        raise UserError(f"runner {runner.name}: {cause} Remove it from `sbatch`.")
    return dict(runner.sbatch)
