"""Runs the numerical tests on the Triton source itself. The interpreter is chosen at import, hence a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_triton_source_passes_the_numerical_tests():
    files = [Path(__file__).with_name(name) for name in ("test_logp.py", "test_grpo.py", "test_few_tokens.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
