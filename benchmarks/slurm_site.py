"""Gives the speed benchmarks a Slurm: a real one inside the tests' qemu guest, and stand-in commands elsewhere."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.fake_slurm import FakeSlurm
from tests.support.guest import in_guest
from tests.support.sandbox import Sandbox
from tests.support.slurm import Slurm
from tests.support.sweeps import SLURM, SweepProject

AnySlurm = Slurm | FakeSlurm
WHICH = "a real Slurm, on an emulated processor" if in_guest() else "stand-ins for Slurm's commands"


def new_site(cleanup: ExitStack, jobs: int) -> tuple[AnySlurm, SweepProject]:
    """Returns an empty queue in which nothing starts, and a project with a sweep of `jobs`."""
    folder = Path(cleanup.enter_context(TemporaryDirectory()))
    slurm: AnySlurm
    if in_guest():
        slurm = Slurm(cleanup.enter_context(Sandbox()), folder / "slurm", nodes=[])
    else:
        slurm = FakeSlurm(folder / "slurm")
    project = SweepProject(folder / "project", slurm.prefix, slurm.environment, scripted=False)
    rollout = {"engine": "embedded"}  # or `submit` would want vLLM installed
    return slurm, project.configure(SLURM, jobs=jobs, model="HuggingFaceTB/SmolLM2-135M-Instruct", rollout=rollout)
