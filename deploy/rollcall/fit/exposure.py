"""Which jobs have servers on TCP, where any user of the node could reach them unless something prevents it."""

from __future__ import annotations

from rollcall.fit.dynamo_limits import DYNAMO
from rollcall.spec import JobSpec

SHARED_NETWORK_VARIABLE = "ROLLCALL_SHARED_NETWORK"  # set where the runner has `private-network: false`


def tcp_servers(job: JobSpec) -> str | None:
    """Names the servers that Rollcall starts and that cannot use a Unix socket. A plain job has none."""
    if job.scenario == "sft":
        return None
    if job.scenario != "rl":
        return None if job.setting("script") else "vLLM's servers"
    if job.framework == DYNAMO:
        return "Dynamo's servers"
    rollout = job.rl.rollout
    return "the router and its engines" if rollout.engine == "vllm" and rollout.router != "direct" else None


def open_listener(job: JobSpec, private_network: bool) -> str | None:
    """Says why other users must be kept off the job's nodes, if they must."""
    if job.scenario != "rl" and job.setting("script"):  # it may need the node's network, so it gets no other
        return "its script's server listens on the node"
    servers = None if private_network else tcp_servers(job)
    return f"{servers} listen on loopback, since the runner has `private-network: false`" if servers else None
