import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.jobs import small_job

from rollcall.cluster.node.deadline import base_warning_s, warning_s
from rollcall.cluster.state.model_files import weight_bytes


def test_the_warning_shrinks_to_fit_a_short_limit():
    assert [base_warning_s(minutes) for minutes in (2, 4, 240)] == [30, 60, 90]
    assert warning_s(2, 60 * 10**9, 100) == 60


def test_the_warning_follows_the_checkpoint_and_the_step():
    assert warning_s(240, 60 * 10**9, 0) == 90 + 1400
    assert warning_s(240, 0, 200) == 90 + 300


def test_a_models_size_is_found_in_its_folder_or_the_hubs_cache(tmp_path, monkeypatch):
    folder = tmp_path / "models--org--name/snapshots/abc"
    folder.mkdir(parents=True)
    for name in ("a.safetensors", "b.safetensors", "config.json"):
        (folder / name).write_bytes(b"x" * 10)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert [weight_bytes(small_job(tmp_path, model)) for model in (folder, "org/name", "org/other")] == [20, 20, 0]


# In a process of its own: a supervisor takes over its process's signals, and ends all of its children.
SUPERVISED = """
import os, sys, time, pathlib
from tests.support.jobs import small_job
from rollcall.cluster.host.children import Command
from rollcall.cluster.node.supervisor import Supervisor
from rollcall.spec import RunFolder

folder = RunFolder(pathlib.Path(sys.argv[1]))
os.environ["SLURM_JOB_END_TIME"] = str(time.time() + 1000)
supervisor = Supervisor(small_job(folder.root, "org/name"), folder, folder.root / "log", 240, lambda: None)
slow_step = '''echo '{"step": 0, "perf/step_s": 700}' > metrics.jsonl'''
runner = Command(["sh", "-c", f"trap 'exit 75' USR2; {slow_step}; sleep 100 & wait"], os.environ)
print(supervisor.execute(runner, can_save=True)[0])
"""


@pytest.mark.slow
def test_a_job_with_slow_steps_is_told_to_save_long_before_slurm_warns(tmp_path):
    repository = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", SUPERVISED, tmp_path], cwd=repository, text=True) == "75\n"
