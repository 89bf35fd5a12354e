"""Reads and edits the pins of an overlay's lock, which is a pip requirements file."""

from __future__ import annotations

import re
from collections.abc import Iterable

_PIN = re.compile(r"^(?P<name>[A-Za-z0-9][\w.-]*)(?:\[.*?\])?\s*(?:==\s*(?P<version>[^\s;\\]+))?", re.MULTILINE)


def canonical(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def pins_in(lock: str) -> dict[str, str]:
    """Returns each package's version, which is empty for one that is named by its URL."""
    return {canonical(found["name"]): found["version"] or "" for found in _PIN.finditer(lock)}


def with_pin(lock: str, package: str, version: str, hashes: Iterable[str]) -> str:
    """Returns the lock with this pin at its end, in place of any that the package had."""
    entries = re.split(r"(?<!\\)\n", lock.replace("\r\n", "\n").rstrip("\n"))
    pin = " \\\n".join([f"{package}=={version}", *(f"    --hash=sha256:{each}" for each in sorted(hashes))])
    return "\n".join([*(entry for entry in entries if package not in pins_in(entry)), pin, ""])
