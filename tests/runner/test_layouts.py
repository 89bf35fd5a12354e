"""In fp32, each parallel layout gives a single process's loss, gradients and next weights, and resumes bit for bit."""

import pytest
import torch
from safetensors.torch import load_file
from tests.support import layout_cases
from tests.support.families import example_model
from tests.support.jobs import small_job
from tests.support.layout_cases import outcome
from torch.distributed import checkpoint as dcp

from rollcall.spec import RunFolder
from rollcall_runner.export.conversion import convert

pytestmark = pytest.mark.slow
MODELS = {
    "tied": ("qwen2", {}),  # whose vocabulary tensor parallelism must pad
    "moe": ("qwen3_moe", {"tie_word_embeddings": False}),
    **{family: (family, {}) for family in ("mistral", "glm4_moe", "qwen3_5", "qwen3_5_moe")},
}
EXTRAS = {"entropy_coef": 0.1, "kl_coef": 0.1, "algorithm": "gspo"}
# model, ranks, layout, and settings that the single process has too
CASES = {
    "tp2": ("tied", 2, {"tp": 2}, {}),
    "tp2-native": ("tied", 2, {"tp": 2, "logp": "native"}, EXTRAS),
    "pp2": ("tied", 2, {"pp": 2}, {}),
    "dp2": ("tied", 2, {}, {}),
    "ep2": ("moe", 2, {"ep": 2}, {}),
    "tp2-ep2": ("moe", 2, {"tp": 2, "ep": 2}, {}),
    "tp2-pp2-replay": ("moe", 4, {"tp": 2, "pp": 2, "recompute": True}, EXTRAS | {"routing_replay": True}),
    "tp2-ep4-dp2": ("moe", 4, {"tp": 2, "ep": 4}, {}),
    "tp2-cp2-ep2-replay": ("moe", 4, {"tp": 2, "cp": 2, "ep": 2}, EXTRAS | {"routing_replay": True}),
}
LONG_CASES = {
    "qwen3.5-tp2-cp2": ("qwen3_5", 4, {"tp": 2, "cp": 2}, {}),
    "qwen3.5-pp2-dp2": ("qwen3_5", 4, {"pp": 2, "recompute": True}, {}),
    "qwen3.5-tp2-ep2-replay": ("qwen3_5_moe", 2, {"tp": 2, "ep": 2}, {"routing_replay": True}),
    "cp2-dp2": ("tied", 4, {"cp": 2}, {}),
    "cp2-pp2-native": ("tied", 4, {"cp": 2, "pp": 2, "logp": "native", "recompute": True}, EXTRAS),
    "mistral-cp4": ("mistral", 4, {"cp": 4}, {}),
    "glm-cp2": ("glm4_moe", 2, {"cp": 2}, {}),
    "mistral-tp2-pp2": ("mistral", 4, {"tp": 2, "pp": 2}, {}),
    "glm-tp2-pp2-ep2": ("glm4_moe", 4, {"tp": 2, "pp": 2, "ep": 2, "recompute": True}, {}),
    "glm-dp2-replay": ("glm4_moe", 2, {}, {"routing_replay": True}),
}
each_case = layout_cases.parametrize(CASES, LONG_CASES)


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    def make_model(folder):
        family, changes = MODELS[folder.name]
        example_model(folder, family, **changes)

    return layout_cases.train_selected(request, "tests.support.layouts", tmp_path_factory.mktemp("layouts"), make_model)


def adam_state(folder):
    reader = dcp.FileSystemReader(folder / "step-000001")
    stored = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(each.size) for name, each in stored.items() if name.startswith("adam.")}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state


@each_case
def test_adams_state_is_saved_alike_in_every_layout_and_loads_in_another(root, name, case):
    outcome(root / name)
    plain = adam_state(root / case.single / "checkpoints")
    torch.testing.assert_close(adam_state(root / name / "moved"), plain, atol=0, rtol=0)
    ours = adam_state(root / name / "checkpoints")
    assert ours.keys() == plain.keys() and len(ours) > 40
    for key, tensor in plain.items():
        assert tensor.any() and (ours[key] - tensor).norm() < 2e-3 * tensor.norm(), key


@each_case
def test_a_checkpoint_of_every_layout_exports_the_trainers_weights(root, name, case, tmp_path):
    expected, folder = outcome(root / name)["saved"], root / name
    (target := tmp_path / "hf").mkdir()
    spec = small_job(tmp_path, root / case.model)
    convert(spec, RunFolder(folder), folder / "checkpoints/step-000001", target)
    ours = load_file(target / "model.safetensors")
    torch.testing.assert_close({key: ours[key] for key in expected}, expected, atol=0, rtol=0)


@each_case
def test_layout(root, name, case):
    ours, plain = outcome(root / name), outcome(root / case.single)
    for step in ("metrics", "next metrics"):
        tallied = ("train/entropy", "train/rollout_ratio_max", "train/ratio_max")
        for key in ("train/loss", "train/grad_norm", "train/logprob_mean", "train/rollout_logprob_abs_diff", *tallied):
            rel = 1e-3 if step != "metrics" and key.endswith("_max") else 1e-5  # one token's, after Adam's rounding
            assert ours[step][key] == pytest.approx(plain[step][key], rel=rel, abs=1e-6), (step, key)
    assert ours["fused norm"] == pytest.approx(plain["metrics"]["train/grad_norm"], rel=1e-5)  # as a GPU takes it
    torch.testing.assert_close(ours["logprobs"], plain["logprobs"], atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(ours["gradients"], plain["gradients"], atol=2e-6, rtol=1e-4)
    assert ours["weights"].keys() == plain["weights"].keys()
    for key, weight in ours["weights"].items():  # Adam makes a step of lr from a gradient that is only rounding
        assert (weight - plain["weights"][key]).abs().median() < 1e-5, key
    torch.testing.assert_close(ours["resumed"], ours["weights"], atol=0, rtol=0)


@each_case
def test_the_fixed_samples_find_both_paths_exact(root, name, case):
    trial = outcome(root / name)["trial"]
    errors = ("logprob_error_max", "hidden_grad_error", "weight_grad_error")
    assert all(path[error] < 1e-4 for path in trial["paths"].values() for error in errors), trial
    assert trial["model_gradient"]["fused_to_native"] < 1e-4
    assert trial["fused_calls"] > 0
