import os
import shutil

import pytest
import submitit  # noqa: F401  Its import closes all log handlers; under capsys, absl's would close pytest's stderr.

pytest_plugins = ["tests.support.guest_tests"]
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and the guest needs a core
os.environ["HF_HUB_OFFLINE"] = "1"  # a test that wants a Hub starts its own, and names it in HF_ENDPOINT
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `datasets` sends these to a fixed host, whatever the endpoint


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()
