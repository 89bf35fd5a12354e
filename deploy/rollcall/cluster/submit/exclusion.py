"""Decides which jobs ask Slurm to keep other users off their nodes."""

from __future__ import annotations

from rollcall.config.runner import Runner
from rollcall.fit.exposure import open_listener, tcp_servers
from rollcall.spec import JobSpec


def why_exclusive(spec: JobSpec, runner: Runner) -> str | None:
    """Returns why the job needs its nodes to itself. It is None if the runner's `sbatch` settles the sharing."""
    if runner.executor != "slurm" or "exclusive" in runner.sbatch or runner.sbatch.get("oversubscribe"):
        return None
    if "identity" not in spec.provenance and (servers := tcp_servers(spec)):  # release 0.1 stored it
        return f"{servers} listen on loopback"
    return open_listener(spec, runner.private_network)
