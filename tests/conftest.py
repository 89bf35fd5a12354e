import shutil

import pytest

pytest_plugins = ["tests.support.guest_tests"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()
