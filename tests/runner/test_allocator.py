"""Expandable segments are for the trainer alone."""

import os
import subprocess
import sys

import pytest

from rollcall_runner.runtime.environment import prepare_environment, trainers_allocator_options

ON, OFF, OTHER = "expandable_segments:True", "expandable_segments:False", "roundup_power2_divisions:[256:1,>:4]"


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("given", "engines", "trainers"),
    [
        ("", "", ON),
        (ON, "", ON),
        (f"{OTHER}, expandable_segments: True", OTHER, f"{ON},{OTHER}"),
        (OFF, OFF, f"{ON},{OFF}"),
    ],
)
def test_the_users_other_options_reach_both(monkeypatch, name, given, engines, trainers):
    monkeypatch.setattr(os, "environ", {name: given})
    prepare_environment(gpus=1, ranks=1, nodes=1)
    assert os.environ[name] == engines
    assert trainers_allocator_options() == trainers


# Eight tensors with a gap after each, and then one that fits only if the gaps are given back.
GAPS = """
import torch
from rollcall_runner.runtime.hardware import avoid_fragmentation
def mib(count): return torch.empty(count * 2**20, dtype=torch.uint8, device="cuda")
torch.cuda.set_per_process_memory_fraction(4.5 * 2**30 / torch.cuda.mem_get_info()[1])
avoid_fragmentation(torch.device("cuda"))
mib(4096)
tensors = [mib(256) for _ in range(16)][::2]
mib(1024)
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("given", "fits"), [(OTHER, True), (OFF, False)])
def test_gaps_between_tensors_are_used_again(given, fits):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": given}
    done = subprocess.run([sys.executable, "-c", GAPS], env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode == 0, "OutOfMemoryError" in done.stderr) == (fits, not fits), done.stderr
