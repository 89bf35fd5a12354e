"""The path for few tokens against float64: on a GPU, or in Triton's interpreter."""

import pytest
import torch
from tests.kernels.conftest import INTERPRETED
from tests.kernels.reference import BF16, FP32, assert_exact, make_case, plain_logp, relative_error, run

from rollcall_kernels import linear_logp, logp

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", BF16) if ON_GPU else ("cpu", FP32)  # a CPU's bf16 product cannot write fp32
pytestmark = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="needs a GPU, or the interpreter")


@pytest.fixture(autouse=True)
def only_that_path(monkeypatch, small_thresholds):
    monkeypatch.setattr(logp, "FEW_TOKENS", 512)
    monkeypatch.setattr(logp, "log_odds", None)
    if not ON_GPU:
        monkeypatch.setattr(logp, "_has_wide_products", lambda _: True)
        monkeypatch.setattr("rollcall_kernels.few_tokens._BLOCK", 256)


@pytest.mark.parametrize("shape", [(19, 64, 700), (7, 37, 1001), (3, 64, 20_000 if ON_GPU else 256)], ids=str)
def test_matches_float64(shape):
    case = make_case(DEVICE, DTYPE, *shape, temperature=0.6)
    case.targets[1], case.logp_grad[1] = -100, torch.inf
    results = run(case)
    case.logp_grad[1] = 0
    assert_exact(case, results, slack=1.5)
    assert results["logp"][1] == 0 and not results["hidden"][1].any()
    assert linear_logp(case.hidden, case.weight, case.targets, temperature=0.6).equal(results["logp"])


@pytest.mark.parametrize("nats", [-200, 15, 30])
def test_a_target_far_from_the_others_keeps_its_relative_precision(nats):
    case = make_case(DEVICE, DTYPE, tokens=1)
    case.weight[case.targets] = case.hidden * (nats / case.hidden.float().square().sum()).to(DTYPE)
    results, exact = run(case), run(case.as_dtype(torch.float64), plain_logp)
    assert relative_error(results["logp"], exact["logp"]) < 1e-3
    assert relative_error(results["weight"], exact["weight"]) < 1e-2


def test_a_vocabulary_of_one_is_certain_and_nan_is_not_hidden():
    assert not any(value.any() for value in run(make_case(DEVICE, DTYPE, tokens=3, vocab=1)).values())
    case = make_case(DEVICE, DTYPE)
    case.weight[5, 0] = torch.nan
    assert run(case)["logp"].isnan().all()
