"""The example of docs/python.md, in the project that `init` writes, with the scripted runner."""

import subprocess
import sys

import pytest
from tests.support.manual import REPO, blocks
from tests.support.sweeps import PATIENCE_S, SweepProject


@pytest.mark.slow
def test_the_example_runs_two_jobs_and_repeats_neither(tmp_path):
    project = SweepProject(tmp_path / "project")
    project.rollcall("init")
    (example,) = blocks("python", pages=[REPO / "docs/python.md"])
    options = {"cwd": project.root, "env": project.environment, "timeout": PATIENCE_S}
    try:
        for _ in range(2):
            done = subprocess.run([sys.executable, "-c", example.text], capture_output=True, text=True, **options)
            assert (done.returncode, done.stderr) == (0, "")
            assert done.stdout.splitlines()[-2:] == [f"{lr} succeeded {[0.5] * 4}" for lr in (1e-5, 2e-5)]
    finally:
        project.clean_up()
    assert len(project.starts()) == 2
