"""Finds the user's login for a registry, where enroot and Apptainer keep it. Nothing here is stored or shown."""

from __future__ import annotations

import base64
import json
import netrc
import os
from contextlib import suppress
from pathlib import Path

from rollcall.registry.reference import DOCKER_HUB

_OF_DOCKER_HUB = ("auth.docker.io", "docker.io", "index.docker.io", "https://index.docker.io/v1/")


def basic_login(registry: str) -> str | None:
    """Returns an Authorization header's value, if the user has logged in to the registry."""
    hosts = [registry, registry.partition(":")[0], *(_OF_DOCKER_HUB if registry == DOCKER_HUB else ())]
    configs = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        machines = netrc.netrc(Path(os.environ.get("ENROOT_CONFIG_PATH") or configs / "enroot", ".credentials")).hosts
        for user, _, password in filter(None, map(machines.get, hosts)):  # enroot expands variables there
            return f"Basic {base64.b64encode(os.path.expandvars(f'{user}:{password}').encode()).decode()}"
    for file in (".apptainer/docker-config.json", ".docker/config.json"):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            for login in filter(None, map(json.loads((Path.home() / file).read_bytes())["auths"].get, hosts)):
                return f"Basic {login['auth']}"
    return None
