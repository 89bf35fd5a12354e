"""Which jobs have servers on TCP, where any user of the node could reach them unless something prevents it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from rollcall.fit.dynamo_limits import DYNAMO

SHARED_NETWORK_VARIABLE = "ROLLCALL_SHARED_NETWORK"  # set where the runner has `private-network: false`


class Described(Protocol):
    @property
    def scenario(self) -> str: ...
    @property
    def framework(self) -> str: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...


def tcp_servers(job: Described) -> str | None:
    """Those that Rollcall starts and that cannot use a Unix socket. A plain job has none."""
    if job.scenario != "rl":
        return None if "script" in job.settings else "vLLM's servers"
    if job.framework == DYNAMO:
        return "Dynamo's servers"
    rollout = job.settings["rollout"]
    return "the router and its engines" if rollout["engine"] == "vllm" and rollout["router"] != "direct" else None


def open_listener(job: Described, private_network: bool) -> str | None:
    """Why other users must be kept off the job's nodes, if they must."""
    if job.scenario != "rl" and "script" in job.settings:  # it may need the node's network, so it gets no other
        return "its script's server listens on the node"
    servers = None if private_network else tcp_servers(job)
    return f"{servers} listen on loopback, since the runner has `private-network: false`" if servers else None
