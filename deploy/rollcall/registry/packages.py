"""Asks pip which files of a Python package vLLM's image would install. pip knows the site's index and its logins."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Collection
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from rollcall.spec import UserError

# The image has Ubuntu 22.04, with glibc 2.35.
_PYTHON = "3.12"
_LINUXES = ("manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 36)))


class Package(NamedTuple):
    version: str
    hashes: set[str]
    requires: list[Requirement]


def look_up(wanted: Requirement, architectures: Collection[str]) -> Package:
    """Looks a package up for each CPU architecture. The first architecture decides the version."""
    first, *others = architectures
    found = [_file_of(f"{wanted.name}{wanted.specifier}", first)]
    metadata = found[0]["metadata"]
    found += [_file_of(f"{wanted.name}=={metadata['version']}", architecture) for architecture in others]
    hashes = {each["download_info"]["archive_info"]["hashes"]["sha256"] for each in found}
    environment = {"python_version": _PYTHON, "python_full_version": f"{_PYTHON}.0", "sys_platform": "linux"}
    cases = [
        environment | {"platform_system": "Linux", "platform_machine": architecture, "extra": extra}
        for architecture in architectures
        for extra in ("", *wanted.extras)
    ]
    requires = [Requirement(line) for line in metadata.get("requires_dist", ())]
    requires = [each for each in requires if not each.marker or any(map(each.marker.evaluate, cases))]
    return Package(metadata["version"], hashes, requires)


def _file_of(requirement: str, architecture: str) -> Any:
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", "--quiet", "--report", "-"]
    command += ["--no-input", "--disable-pip-version-check", "--python-version", _PYTHON]
    command += [f"--platform={linux}_{architecture}" for linux in _LINUXES]
    with tempfile.TemporaryDirectory() as empty:  # as its folder, pip would take a name for a path in it
        done = subprocess.run([*command, "--target", empty, requirement], cwd=empty, capture_output=True, text=True)
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: ")
        fix = "Correct the name, or run this where pip reaches its index."
        if "No module named pip" in said:
            fix = "Install pip in Rollcall's environment."
        raise UserError(f"pip found no `{requirement}` for Python {_PYTHON} on {architecture}: {said}. {fix}")
    return json.loads(done.stdout)["install"][0]
