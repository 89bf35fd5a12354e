"""Words the command that adds one of Rollcall's extras."""

from __future__ import annotations

import importlib.metadata
import json
import shlex
from urllib.parse import unquote, urlsplit


def install_command(extra: str) -> str:
    """Returns the pip command for an extra. It names this copy's origin, since an index may have another `rollcall`."""
    copy = next(iter(importlib.metadata.distributions(name="rollcall")), None)
    if not (record := copy and copy.read_text("direct_url.json")):
        return f"pip install '.[{extra}]'"
    origin = json.loads(record)  # as PEP 610 has it
    if vcs := origin.get("vcs_info"):
        origin["url"] = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if origin.get("dir_info", {}).get("editable"):
        return shlex.join(["pip", "install", "-e", f"{unquote(urlsplit(origin['url']).path)}[{extra}]"])
    return shlex.join(["pip", "install", f"rollcall[{extra}] @ {origin['url']}"])
