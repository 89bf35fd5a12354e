"""Each parallel layout starts, trains, merges and exports a single process's adapters, and resumes bit for bit."""

import pytest
import torch
from tests.support import layout_cases
from tests.support.adapters import read_adapter, stored
from tests.support.families import example_model
from tests.support.jobs import small_job
from tests.support.layout_cases import outcome

from rollcall.spec import RunFolder
from rollcall_runner.export.conversion import convert

pytestmark = pytest.mark.slow
KL, REPLAY = {"kl_coef": 0.1}, {"routing_replay": True}
# family, ranks, layout, and settings that the single process has too
CASES = {
    "tp2-pp2": ("qwen2", 4, {"tp": 2, "pp": 2, "recompute": True}, KL),
    "tp2-ep2": ("qwen3_moe", 2, {"tp": 2, "ep": 2}, {}),
}
LONG_CASES = {
    "dp2-cpu-adam": ("qwen2", 2, {"optimizer": "cpu-adam"}, KL),
    "cp2-dp2-native": ("qwen2", 4, {"cp": 2, "logp": "native"}, KL),
    "tp2-dp2": ("qwen2", 4, {"tp": 2}, KL),
    "ep2-dp4": ("qwen3_moe", 4, {"ep": 2}, {}),
    "tp2-ep4-cpu-adam": ("qwen3_moe", 4, {"tp": 2, "ep": 4, "optimizer": "cpu-adam"}, {}),
    "tp2-cp2-ep2-replay": ("qwen3_moe", 4, {"tp": 2, "cp": 2, "ep": 2}, KL | REPLAY),
    "qwen3.5-tp2-cp2": ("qwen3_5", 4, {"tp": 2, "cp": 2}, {}),
    "qwen3.5-tp2-ep2": ("qwen3_5_moe", 2, {"tp": 2, "ep": 2}, {}),
    "glm-tp2-pp2-ep2": ("glm4_moe", 4, {"tp": 2, "pp": 2, "ep": 2, "recompute": True}, KL),
    "mistral-cp2-pp2": ("mistral", 4, {"cp": 2, "pp": 2}, {}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    root, program = tmp_path_factory.mktemp("lora-layouts"), "tests.support.lora_layouts"
    return layout_cases.train_selected(request, program, root, lambda folder: example_model(folder, folder.name))


@layout_cases.parametrize(CASES, LONG_CASES)
def test_layout(root, name, case, tmp_path):
    plain, ours = outcome(root / case.single), outcome(root / name)
    torch.testing.assert_close(ours["start"], plain["start"], atol=0, rtol=0)
    torch.testing.assert_close(ours["merged"], plain["merged"], atol=1e-7, rtol=1e-6)
    torch.testing.assert_close(ours["merged in bf16"], plain["merged in bf16"], atol=0, rtol=0)
    for key in ("train/loss", "train/grad_norm", "train/logprob_mean", *["train/kl"] * ("kl_coef" in case.shared)):
        assert ours["metrics"][key] == pytest.approx(plain["metrics"][key], rel=1e-5, abs=1e-6), key
    torch.testing.assert_close(ours["gradients"], plain["gradients"], atol=5e-6, rtol=1e-4)
    assert all(gradient.any() for key, gradient in plain["gradients"].items() if ".experts." not in key)
    torch.testing.assert_close(ours["resumed"], ours["next"], atol=0, rtol=0)

    trial = ours["trial"]
    assert trial["model_gradient"]["norm"] > 0 and trial["model_gradient"]["fused_to_native"] < 1e-4
    for path in trial["paths"].values():
        assert path["hidden_grad_error"] < 1e-4 and path["weight_grad_error"] is None

    run, later = RunFolder(root / name), tmp_path
    convert(small_job(root / name, root / case.model), run, run.checkpoints / "step-000002", later)
    torch.testing.assert_close(stored(later), stored(run.export), atol=1e-7, rtol=1e-6)
    torch.testing.assert_close(read_adapter(later / "adapter"), read_adapter(run.export / "adapter"), atol=0, rtol=0)
