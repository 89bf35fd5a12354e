import os
import re
import subprocess
import sys

import pytest
from tests.support.fake_slurm import FakeSlurm
from tests.support.feeders import LimitedSite
from tests.support.registry import registry  # noqa: F401
from tests.support.sweeps import SweepProject, snapshot_only_the_scripted_runner

from rollcall.cli.main import main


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
        self.tasks = []
        for name in set(os.environ) - set(self.project.environment):
            monkeypatch.delenv(name)
        self.project.environment |= FakeSlurm(self.slurm).environment
        for name, value in self.project.environment.items():
            monkeypatch.setenv(name, value)
        snapshot_only_the_scripted_runner(monkeypatch)

    def rollcall(self, *arguments, status=0):
        ended = main(["-C", str(self.project.root), *arguments])
        output = self.output()
        assert status in (None, ended), output
        return output

    def output(self):
        return "".join(self._capsys.readouterr())

    def calls(self, name):
        return [line for line in (self.slurm / "calls").read_text().splitlines() if line.startswith(f"{name} ")]

    def queue(self):
        return (self.slurm / "queue").read_text().splitlines()

    def queued_job_ids(self):
        return [self.project.job_id(*row.split("|")[:2]) for row in self.queue() if "@rollcall-" in row]

    def start_task(self, number, node=0, index=0, before=""):
        """Does what srun would for the `number`th sbatch call. `before` is code to run first."""
        folder = re.search(r"--chdir=(.*)", self.script(number))[1]
        slurm = {"ARRAY_JOB_ID": number, "ARRAY_TASK_ID": index, "NODEID": node}
        environment = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        code = f"import submitit; {before or 'pass'}; submitit.helpers.DelayedSubmission.load('task.pkl').result()"
        self.tasks.append(subprocess.Popen([sys.executable, "-c", code], cwd=folder, env=environment))
        return self.tasks[-1]

    def end(self, number, state="COMPLETED"):
        """Takes the jobs of the `number`th sbatch call out of the queue."""
        rows = [row.replace("PENDING", state) if f"|{number}_" in row else row for row in self.queue()]
        (self.slurm / "queue").write_text("".join(f"{row}\n" for row in rows))

    def script(self, number):
        return (self.slurm / f"script-{number}").read_text()


@pytest.fixture
def site(tmp_path, monkeypatch, capsys):
    site = FakeSite(tmp_path, monkeypatch, capsys)
    yield site
    for task in site.tasks:
        task.kill()
        task.wait()


@pytest.fixture
def limited(site, monkeypatch):
    return LimitedSite(site, monkeypatch)
