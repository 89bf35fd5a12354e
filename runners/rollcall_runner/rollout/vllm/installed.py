"""Finds out which vLLM a job has, and whether the packages around it fit. It imports neither vLLM nor torch.

Run as a program, it prints vLLM's version and those of its requirements that another folder hides.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import rollcall.spec
from rollcall.spec import JobSpec, UserError
from rollcall.spec.releases import SUPPORTED, Release, release_of
from rollcall_runner.runtime.errors import starting

log = logging.getLogger(__name__)
PYTHON_VARIABLE = "ROLLCALL_VLLM_PYTHON"
TRAINERS_NEEDS = ("torch>=2.11", "transformers>=5.17,<6", "megatron-core==0.21.*")
_FIX = f"Use vLLM's image at {SUPPORTED}, and correct or remove the project's own lock in images/, if it has one."


def check_packages(spec: JobSpec) -> None:
    for needed in map(Requirement, TRAINERS_NEEDS if spec.is_training else ()):
        found = _versions(needed.name)
        if not (found and needed.specifier.contains(found[0], prereleases=True)):
            raise UserError(f"the trainer needs {needed}, but finds {found[0] if found else 'none'}. {_FIX}")
    if not spec.is_training or spec.rl.rollout.engine == "vllm":
        installed_release(vllm_python())


def vllm_python() -> str:
    return os.environ.get(PYTHON_VARIABLE, sys.executable)


@functools.cache
def installed_release(python: str) -> Release:
    """Returns the release of vLLM that a Python has, and refuses one whose requirements are hidden."""
    variables = os.environ | {"PYTHONPATH": python_path()}
    with starting(python, PYTHON_VARIABLE):
        probe = subprocess.run([python, "-m", __name__], env=variables, capture_output=True, text=True, check=False)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise UserError(f"{python} has no usable vLLM ({cause}). Check the image, or {PYTHON_VARIABLE}.")
    version, hidden = json.loads(probe.stdout.splitlines()[-1])
    if hidden:
        raise UserError(f"vLLM {version} needs {'; '.join(hidden)}. {_FIX}")
    if not (release := release_of(version)).is_supported:
        log.warning("This is vLLM %s, and Rollcall supports %s.", version, SUPPORTED)
    return release


def python_path() -> str:
    """Returns a PYTHONPATH on which another interpreter finds our extension and middleware."""
    ours = [str(Path(__file__).parents[3]), str(Path(rollcall.spec.__file__).parents[2])]
    return os.pathsep.join(dict.fromkeys(filter(None, [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *ours])))


def _versions(name: str) -> list[str]:
    """Lists a package's versions in the order of the path, so the first is the one that is imported."""
    return [each.version for each in metadata.distributions(name=name)]


def _hidden_requirements() -> Iterator[str]:
    """Describes each requirement of vLLM's whose fitting version is hidden by another on the path.

    One with no fitting version does not count, since an image may break it on purpose.
    """
    for needed in map(Requirement, metadata.requires("vllm") or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            found = _versions(needed.name)
            fits = [needed.specifier.contains(version, prereleases=True) for version in found]
            if any(fits) and not fits[0]:
                yield f"{needed.name}{needed.specifier}, but {found[0]} hides its {found[fits.index(True)]}"


if __name__ == "__main__":
    print(json.dumps([metadata.version("vllm"), list(_hidden_requirements())]))
