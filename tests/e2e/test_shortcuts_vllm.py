"""A real vLLM starts again without each of its faster parts that fails."""

import os

import pytest
from tests.e2e.test_training_vllm import PYTHON, start

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.skipif(not PYTHON.exists(), reason="needs vLLM")]
DYING_FRONT_END = '#!/bin/sh\n[ "$2" = --help ]\n'
# The error comes from within our scheduler's file, as it would if vLLM's classes had changed.
BREAKING_SCHEDULER = """
import builtins
build = builtins.__build_class__
def build_all_but_one(body, name, /, *bases, **options):
    assert name != "_Lean", "injected"
    return build(body, name, *bases, **options)
builtins.__build_class__ = build_all_but_one
"""


def test_a_job_trains_though_the_rust_front_end_and_our_scheduler_both_fail(tmp_path, monkeypatch):
    (faults := tmp_path / "faults").mkdir()
    (faults / "sitecustomize.py").write_text(BREAKING_SCHEDULER)
    (faults / "vllm-rs").write_text(DYING_FRONT_END)
    (faults / "vllm-rs").chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(faults), prepend=os.pathsep)
    monkeypatch.setenv("VLLM_RUST_FRONTEND_PATH", str(faults / "vllm-rs"))
    folder, runner = start(tmp_path)
    try:
        output, _ = runner.communicate(timeout=280)
    finally:
        runner.terminate()
    assert runner.returncode == 0, output
    for part in ("its Rust front end", "Rollcall's scheduler"):
        assert output.count(f"vLLM starts again without {part}.") == 1, output
    gaps = [row["train/rollout_logprob_abs_diff"] for row in folder.read_metrics()]
    assert len(gaps) == 3 and max(gaps) < 0.05
