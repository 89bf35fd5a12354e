"""Looks at the node that a job starts on: its devices and its enroot."""

from __future__ import annotations

import os
import re
from pathlib import Path

ROOT = Path("/")
_ENROOT_CONFIGS = ("etc/enroot/enroot.conf", "usr/local/etc/enroot/enroot.conf")


def enroot_setting(name: str) -> str | None:
    """Returns a setting of enroot. The environment wins over its files."""
    paths = [ROOT / each for each in _ENROOT_CONFIGS]
    configs = "".join(path.read_text(errors="replace") for path in paths if os.access(path, os.R_OK))
    configured = re.search(rf"^{name}[ \t=]+(.+)$", configs, re.MULTILINE)
    return os.environ.get(name) or (configured[1].strip() if configured else None)


def amd_devices() -> list[Path]:
    """Returns the device files of AMD's GPUs, unless the node has NVIDIA's driver."""
    is_amd = (ROOT / "dev/kfd").exists() and not (ROOT / "dev/nvidiactl").exists()
    return [path for path in (ROOT / "dev/kfd", ROOT / "dev/dri") if path.exists()] if is_amd else []


def device_variables(gpus: bool) -> dict[str, str]:
    """Returns what enroot's hooks need to give a container its devices. Each hook fails without its hardware."""
    variables = {
        "NVIDIA_VISIBLE_DEVICES": "all"
        if gpus and not amd_devices()
        else "void",  # CUDA_VISIBLE_DEVICES picks among them
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    }
    hides_devices = re.fullmatch(r"(?i)y(es)?|t(rue)?|1", enroot_setting("ENROOT_RESTRICT_DEV") or "")
    if gpus and hides_devices and any(ROOT.glob("sys/bus/pci/drivers/mlx?_core/*/infiniband_verbs/*")):
        variables["MELLANOX_VISIBLE_DEVICES"] = os.environ.get("MELLANOX_VISIBLE_DEVICES", "all")
    return variables
