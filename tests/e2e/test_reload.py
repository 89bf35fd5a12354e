"""A sync into one of vLLM's own models, whose CPU back end repacks the experts as several GPU back ends do."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from tests.e2e.test_training_vllm import ON_GPU, PYTHON, name_the_cpu_build_vllm, pytestmark  # noqa: F401

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_a_sync_gives_what_a_start_does_or_fails(tmp_path):
    path = [ROOT, ROOT / "deploy", ROOT / "runners", os.environ.get("PYTHONPATH", "")]
    path += name_the_cpu_build_vllm(tmp_path).values() if not ON_GPU else ()
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([PYTHON, "-m", "tests.support.reloads", tmp_path], env=variables, check=True)
    found = json.loads((tmp_path / "outcomes.json").read_text())

    assert found["doubled"] == [None, []]
    error, differing, compared = found["restored"]
    assert (error, differing) == (None, []) and any("w13_weight" in name for name in compared)
    assert found["in place"] == [[False, True], [True, True], [True, True]]
    assert found["most held"] == 1
    assert "wrote nothing to vLLM's model.norm," in found["no norm"]
    assert "did not take model.layers.0.self_attn.q_proj.bias" in found["a bias"]
    assert "did not take model.layers.0.mlp.experts.8.up_proj.weight" in found["an expert"]
