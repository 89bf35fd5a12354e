"""Runs Slurm's client commands.

None needs accounting: squeue knows the live jobs, and the run folders know the rest.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from rollcall.cluster.host.processes import host_name
from rollcall.spec import UserError

TIMEOUT_S = 120
# A user's default filters and formats would hide jobs from us, and SLURM_CLUSTERS would ask where sbatch did not go.
_HIDDEN = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS")
_IDS_PER_CALL = 500
# A site's wrappers may print other lines around these.
_NUMBER = "[0-9]{1,18}"
# A job's name may look like the fields after it, so the last ones on a line count.
_LISTED = re.compile(rf"^(.*)\|({_NUMBER}|N/A)\|([0-9_+]+)\|([A-Z_]+)\|([^|\n]*)\|(.*)$", re.MULTILINE)
_NODE_KIND = re.compile(rf"^(\S+?)\|({_NUMBER})\+?\|({_NUMBER})\+?\|([^|\n]*)\|(.*)$", re.MULTILINE)
_GPUS = re.compile(rf"(?:^|,)(gpu(?::[\w.+-]+)?):({_NUMBER})(?=$|[,(\s])")
_MIG_SLICE = re.compile(r"\dg\.\d+gb")
_ENDED = frozenset(
    ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")
)


class SlurmError(UserError):
    """Slurm refused a command, or did not answer. That implies nothing about any job."""


class Queued(NamedTuple):
    name: str
    task: int  # its index in its array
    slurm_id: str
    state: str
    time_left: str
    reason: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


class NodeKind(NamedTuple):
    partition: str
    is_default: bool
    cpus: int  # that jobs may take, as with the memory
    memory_mib: int
    gres_counts: tuple[tuple[str, int], ...]  # each name of a GPU, such as `gpu:h100`, with its count
    max_minutes: int | None

    def gpus(self, gres: str = "gpu") -> int:
        """Counts the GPUs of this name. A MIG slice counts only for a job that asks for it by its type."""
        if ":" in gres:
            return sum(count for name, count in self.gres_counts if name == gres)
        return sum(count for name, count in self.gres_counts if not _MIG_SLICE.search(name))


def ask(*command: str) -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_HIDDEN)}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=TIMEOUT_S
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on PATH. Use a Slurm login node, or a local runner.") from None
    except subprocess.TimeoutExpired:
        raise no_answer(command[0]) from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {' '.join(done.stderr.split()) or f'exit status {done.returncode}'}")
    return done.stdout


def no_answer(command: str) -> SlurmError:
    return SlurmError(f"{command} gave no answer in {TIMEOUT_S} s. Try again when Slurm answers.")


def is_over_limit(refusal: str) -> bool:
    """Recognises the reasons that Slurm gives for a submit limit, such as QOSMaxSubmitJobPerUserLimit."""
    return bool(re.search(r"(Max|Grp)SubmitJob", refusal))


def own_jobs() -> list[Queued]:
    """Returns all that count against this user's submit limit, whether they are Rollcall's or not."""
    return [job for job in queue([os.getuid()]) if not job.ended]


def queue(user_ids: Iterable[int]) -> list[Queued]:
    """Returns these users' jobs, from one query. Slurm lists ended jobs for some minutes."""
    return _listing(f"--user={','.join(map(str, sorted(set(user_ids))))}")


def find(name: str, slurm_id: str) -> Queued | None:
    return next((row for row in _listing(f"--name={name}") if row.slurm_id == slurm_id), None)


def cancel(name: str, slurm_ids: list[str] | None, *options: str) -> None:
    """Cancels these jobs, or with None the whole batch. The name is always passed, since Slurm reuses old ids."""
    parts = [slurm_ids[at : at + _IDS_PER_CALL] for at in range(0, len(slurm_ids), _IDS_PER_CALL)] if slurm_ids else []
    for part in [[]] if slurm_ids is None else parts:
        ask("scancel", "--quiet", f"--name={name}", *options, *part)


def _listing(which: str) -> list[Queued]:
    listing = ask("squeue", "--noheader", "--all", "--array", "--states=all", which, "--format=%j|%K|%i|%T|%L|%r")
    return [Queued(name, int(task) if task.isdigit() else 0, *rest) for name, task, *rest in _LISTED.findall(listing)]


def job_name(batch_name: str, title: str = "") -> str:
    """Returns a batch's name in Slurm. The title comes first, since squeue cuts names short."""
    return f"{f'{title}@' if title else ''}rollcall-{batch_name}"


def batch_of(name: str) -> str | None:
    """Returns the batch that `job_name` made this name for."""
    found = re.fullmatch(r"(?:.*@)?rollcall-(\w+)", name)
    return found[1] if found else None


def judge_name(batch_name: str) -> str:
    return f"gate-{job_name(batch_name)}"


def feeder_name(batch_name: str) -> str:
    return f"feed-{job_name(batch_name)}"


def settings() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= *(.*)$", ask("scontrol", "show", "config"), re.MULTILINE))


def node_kinds() -> list[NodeKind]:
    kinds, kept_back = [], _kept_back()
    listing = ask("sinfo", "--noheader", "--all", "--exact", "--format=%P|%c|%m|%l|%G")
    for partition, cpus, mib, limit, gres in _NODE_KIND.findall(listing):
        name = partition.rstrip("*")
        kept_cpus, kept_mib = kept_back.get((name, int(cpus), int(mib)), (0, 0))
        gpus = tuple((kind, int(count)) for kind, count in _GPUS.findall(gres))
        kinds.append(
            NodeKind(name, name != partition, int(cpus) - kept_cpus, int(mib) - kept_mib, gpus, _minutes(limit))
        )
    return kinds


def _kept_back() -> dict[tuple[str, int, int], tuple[int, int]]:
    """Returns the CPUs and MiB that CoreSpecCount and MemSpecLimit keep from jobs, which sinfo's figures include."""
    found: dict[tuple[str, int, int], tuple[int, int]] = {}
    for line in ask("scontrol", "--all", "--oneliner", "show", "node").splitlines():
        node = dict(re.findall(rf"\b(CPUTot|CPUEfctv|RealMemory|MemSpecLimit)=({_NUMBER})", line))
        if (partitions := re.search(r"\bPartitions=(\S+)", line)) and {"CPUTot", "RealMemory"} <= node.keys():
            cpus, mib = int(node["CPUTot"]), int(node["RealMemory"])
            kept = cpus - int(node.get("CPUEfctv", cpus)), int(node.get("MemSpecLimit", 0))
            for name in partitions[1].split(","):
                found[name, cpus, mib] = max(kept, found.get((name, cpus, mib), kept))
    return found


def in_partition(kinds: list[NodeKind], partition: str | None) -> list[NodeKind]:
    """Returns the kinds of node in a partition, or in several joined by commas. None means the default partition."""
    return [kind for kind in kinds if (kind.partition in partition.split(",") if partition else kind.is_default)]


def _minutes(duration: str) -> int | None:
    match = re.fullmatch(rf"(?:(?:({_NUMBER})-)?({_NUMBER}):)?({_NUMBER}):\d+", duration)
    if not match:
        return None
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes


def own_id() -> str:
    """Returns this job's id with its array index, since an array's last task shares its plain id with the array."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]


def own_address() -> str:
    """Returns the address at which Slurm reaches this job's node, which need not be the host name."""
    with contextlib.suppress(SlurmError, KeyError):
        if found := re.search(r"\bNodeAddr=(\S+)", ask("scontrol", "show", "node", os.environ["SLURMD_NODENAME"])):
            return found[1]
    return host_name()


def own_state() -> str | None:
    """Returns this job's state, or None if Slurm does not list it."""
    listing = ask("squeue", "--noheader", "--states=all", f"--jobs={own_id()}", "--format=%T")
    return next(reversed(re.findall(r"^[A-Z_]+$", listing, re.MULTILINE)), None)
