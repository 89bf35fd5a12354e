import os
from pathlib import Path

import pytest
from tests.support.sweeps import SweepProject

from rollcall.cli.main import main

FAKE_SLURM = Path(__file__).parents[1] / "support" / "fake_slurm.sh"


@pytest.fixture
def project(tmp_path):
    project = SweepProject(tmp_path / "project")
    yield project
    project.clean_up()


class FakeSite:
    """A project whose commands run in this process, against stand-ins for Slurm's."""

    def __init__(self, folder, monkeypatch, capsys):
        self.project, self.slurm, self._capsys = SweepProject(folder / "project"), folder / "slurm", capsys
        self.configure = self.project.configure
        self.slurm.mkdir()
        for name in ("sbatch", "squeue", "sinfo", "scontrol", "scancel", "srun", "sacct"):
            (self.slurm / name).symlink_to(FAKE_SLURM)
        for name in ("queue", "calls"):
            (self.slurm / name).touch()
        for name in set(os.environ) - set(self.project.environment):
            monkeypatch.delenv(name)
        ours = {"FAKE_SLURM": str(self.slurm), "PATH": f"{self.slurm}:{os.environ['PATH']}"}
        self.project.environment |= ours
        for name, value in self.project.environment.items():
            monkeypatch.setenv(name, value)

    def rollcall(self, *arguments, status=0):
        ended = main(["-C", str(self.project.root), *arguments])
        output = "".join(self._capsys.readouterr())
        assert ended == status, output
        return output

    def calls(self, name):
        return [line for line in (self.slurm / "calls").read_text().splitlines() if line.startswith(f"{name} ")]

    def queue(self):
        return (self.slurm / "queue").read_text().splitlines()

    def queued_job_ids(self):
        return [self.project.job_id(*row.split("|")[:2]) for row in self.queue() if row.startswith("rollcall-")]

    def script(self, number):
        return (self.slurm / f"script-{number}").read_text()


@pytest.fixture
def site(tmp_path, monkeypatch, capsys):
    return FakeSite(tmp_path, monkeypatch, capsys)
