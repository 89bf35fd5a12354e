"""`linear_logp` against float64, on whichever back end the device gives."""

import os
from dataclasses import replace

import pytest
import torch
from tests.kernels.reference import BF16, FP16, FP32, assert_exact, make_case, plain_logp, relative_error, run

from rollcall_kernels import backend_for, linear_logp

modes = pytest.mark.parametrize("mode", ["fast", "lean"])
dtypes = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=["bf16", "fp16", "fp32"])


def test_names_its_back_end(device):
    def name(dtype, width, offset=0):
        hidden = torch.ones(offset + 2 * width, dtype=dtype, device=device)[offset:].view(2, width)
        return backend_for(hidden, hidden.new_ones(5, width))

    names = [name(BF16, 64), name(FP16, 64), name(BF16, 63), name(BF16, 64, offset=1), name(FP32, 64)]
    if device == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        assert names == ["torch"] * 5
    else:
        best = "triton-tma" if device == "cpu" or torch.cuda.get_device_capability()[0] in (9, 10) else "triton"
        assert names == [best, best, "triton", "triton", "triton"]


@modes
@dtypes
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias-entropy-temperature"])
def test_matches_float64(device, dtype, mode, extras):
    case = make_case(device, dtype, bias=extras, entropy=extras, temperature=0.6 if extras else 1.0)
    assert_exact(case, run(case, mode=mode))


@modes
@pytest.mark.parametrize("shape", [(1, 64, 300), (7, 37, 1001), (5, 72, 256), (5, 1, 129), (3, 2112, 257)], ids=str)
def test_any_size(device, mode, shape):
    case = make_case(device, BF16, *shape)
    assert_exact(case, run(case, mode=mode), slack=1.5)  # over so few numbers, rounding is a matter of luck


@modes
def test_more_tokens_than_a_tile(device, mode):
    case = make_case(device, tokens=133)
    assert_exact(case, run(case, mode=mode))


@modes
def test_a_vocabulary_of_one_is_certain(device, mode):
    results = run(make_case(device, tokens=3, vocab=1, entropy=True), mode=mode)
    assert not any(value.any() for value in results.values())


def test_temperature_scales_the_logits_that_a_sampler_would(device):
    case = make_case(device, temperature=0.6)
    sampler = (case.hidden.float() @ case.weight.float().T / 0.6).log_softmax(1).gather(1, case.targets[:, None])[:, 0]
    ratio = (linear_logp(case.hidden, case.weight, case.targets, temperature=0.6) - sampler).exp()
    assert (ratio - 1).abs().max() < 2e-4


def lift(case, rows, columns, nats):
    """Raises one logit in each of `rows` by about `nats`, through a hidden unit of its own."""
    for unit, (row, column) in enumerate(zip(rows, columns, strict=True)):
        case.hidden[:, unit], case.weight[:, unit] = 0, 0
        case.hidden[row, unit], case.weight[column, unit] = 8, nats / 8


@modes
@dtypes
@pytest.mark.parametrize("nats", [30, 40, 200])
def test_target_far_below_the_largest_logit(device, dtype, mode, nats):
    case = make_case(device, dtype, tokens=8, entropy=nats == 40)
    lift(case, range(4), (case.targets[:4] + torch.tensor([1, 300, 301, 500], device=device)) % 700, nats)
    results = run(case, mode=mode)
    assert results["logp"].min() < 5 - nats
    # Where one token has all the probability, eager's rounded logits cost it nothing. Short of the point at which
    # rows are rewritten (33 nats), fast mode then rounds that token's term three times to eager's two.
    assert_exact(case, results, slack=1.5 if nats == 30 else 1.0)


@modes
def test_every_logit_far_from_zero(device, mode):
    case = make_case(device, bias=True)
    case.bias -= 300
    assert_exact(case, run(case, mode=mode))


@modes
@pytest.mark.parametrize("nats", [16, 30])
def test_target_near_certain_keeps_relative_precision(device, mode, nats):
    case = make_case(device, tokens=6)
    lift(case, range(6), case.targets, nats)
    results, exact = run(case, mode=mode), run(case.as_dtype(torch.float64), plain_logp)
    torch.testing.assert_close(results["logp"].double(), exact["logp"], rtol=1e-3, atol=0)
    assert relative_error(results["hidden"], exact["hidden"]) < 4e-3
    assert relative_error(results["weight"], exact["weight"]) < 4e-3


@modes
@pytest.mark.parametrize("nats", [92, 300])
def test_target_beyond_doubt(device, mode, nats):
    case = make_case(device, tokens=6, entropy=nats == 92)
    lift(case, range(6), case.targets, nats)
    assert all(value.abs().max() < 1e-20 for value in run(case, mode=mode).values())


@modes
def test_tokens_barred_by_the_bias(device, mode):
    case = make_case(device, bias=True, entropy=True)
    case.bias[200:600] = -torch.inf
    case.targets %= 200
    assert_exact(case, run(case, mode=mode))
    case.targets[0] = 300
    assert linear_logp(case.hidden, case.weight, case.targets, case.bias)[0] == -torch.inf


def test_nan_is_not_hidden(device):
    case = make_case(device, tokens=4)
    case.hidden[1, 3] = torch.nan
    results = run(case)
    assert results["logp"].isnan().tolist() == [False, True, False, False]
    assert results["hidden"][1].isnan().all()
    case.weight[(case.targets[0] + 1) % 700] = torch.nan
    assert linear_logp(case.hidden, case.weight, case.targets).isnan().all()


@modes
def test_repeated_targets(device, mode):
    case = make_case(device, bias=True)
    case.targets %= 2
    assert_exact(case, run(case, mode=mode))


@modes
@pytest.mark.parametrize("entropy", [False, True])
def test_ignored_targets_and_zero_gradients_are_skipped(device, mode, entropy):
    case = make_case(device, bias=True, entropy=entropy)
    case.targets[[0, 5, 18]] = -100
    case.logp_grad[[1, 2, 7, 12, 16]] = 0
    case.logp_grad[5] = torch.nan  # whatever the caller's loss makes of an ignored token
    results = run(case, mode=mode)
    assert_exact(case, results)
    assert not results["logp"][[0, 5, 18]].any()
    assert not results["hidden"][[0, 5, 18] if entropy else [0, 1, 2, 5, 7, 12, 16, 18]].any()


@pytest.mark.parametrize("idle", [slice(0, 30), slice(20, None), slice(1, None, 2), slice(1, None)], ids=str)
def test_any_pattern_of_zero_gradients(device, idle):
    case = make_case(device, tokens=50, vocab=300)
    case.logp_grad[idle] = 0
    assert_exact(case, run(case, mode="fast"))


@modes
def test_one_ignored_target_among_many(device, mode):
    case = make_case(device, tokens=40, vocab=300, entropy=True)
    case.targets[3] = -100
    assert_exact(case, run(case, mode=mode))


@modes
@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_to_learn_from(device, mode, tokens):
    case = make_case(device, tokens=tokens, bias=True, entropy=True)
    case.targets[:] = -100
    results = run(case, mode=mode)
    assert results["logp"].shape == results["entropy"].shape == (tokens,)
    assert results["weight"].shape == case.weight.shape
    assert not any(value.any() for value in results.values())


def test_gradient_of_the_entropy_alone(device):
    case = make_case(device, FP32, tokens=5)
    grads = []
    for function in (linear_logp, plain_logp):
        hidden, weight, _ = case.leaves()
        grads.append(torch.autograd.grad(function(hidden, weight, case.targets, return_entropy=True)[1].sum(), hidden))
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-4)


def test_batch_dimensions_and_strides(device):
    case = make_case(device, tokens=12)
    expected = run(case)
    strided = replace(
        case,
        hidden=case.hidden.view(3, 4, 64).transpose(0, 1).contiguous().transpose(0, 1),
        weight=case.weight.T.contiguous().T,
        targets=case.targets.int().repeat_interleave(2)[::2].view(3, 4),
        logp_grad=case.logp_grad.view(3, 4),
    )
    results = run(strided)
    assert results["logp"].shape == (3, 4)
    assert all(torch.equal(results[name].flatten(), expected[name].flatten()) for name in expected)
    assert linear_logp(case.hidden[0], case.weight, case.targets[0]).shape == ()


def test_misaligned_views(device):
    case = make_case(device, tokens=5)
    case.weight = torch.cat([case.weight.new_zeros(1), case.weight.flatten()])[1:].view_as(case.weight)
    assert_exact(case, run(case))


@modes
@pytest.mark.parametrize("trained", ["hidden", "weight"])
def test_frozen_parts(device, mode, trained):
    case = make_case(device, tokens=6)
    expected = run(case, mode=mode)
    leaf = getattr(case, trained).requires_grad_()
    linear_logp(case.hidden, case.weight, case.targets, mode=mode).backward(case.logp_grad)
    assert torch.equal(leaf.grad, expected[trained])


@modes
def test_padding_rows_get_nothing(device, mode):
    case = make_case(device, FP32, tokens=9, vocab=1001, bias=True, entropy=True)
    padded = replace(
        case,
        weight=torch.cat([case.weight, case.weight.new_full((23, 64), 1e4)]),
        bias=torch.cat([case.bias, case.bias.new_full((23,), 1e4)]),
    )
    results = run(padded, mode=mode, global_vocab_size=1001)
    for name in ("weight", "bias"):
        assert not results[name][1001:].any()
        results[name] = results[name][:1001]
    assert_exact(case, results)


@modes
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])
def test_adds_into_main_grad(device, mode, dtype):
    case = make_case(device, tokens=9)
    before = torch.randn_like(case.weight, dtype=dtype) / 64
    main_grad = before.clone()
    assert "weight" not in run(case, mode=mode, main_grad=main_grad)
    assert relative_error(main_grad, before + run(case.as_dtype(torch.float64), plain_logp)["weight"]) < 4e-3


def test_second_backward_over_a_retained_graph(device):
    case = make_case(device, FP32, tokens=9)
    hidden, weight, _ = case.leaves()
    logp = linear_logp(hidden, weight, case.targets, mode="fast")
    torch.autograd.grad(logp[4:].sum(), hidden, retain_graph=True)  # moves the kept rows
    logp.backward(case.logp_grad)
    assert_exact(case, {"logp": logp.detach(), "hidden": hidden.grad, "weight": weight.grad})


def test_mode_follows_the_budget(device):
    case = make_case(device, tokens=4)
    logits_bytes = 4 * 700 * 2

    def keeps_logits(**options):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
            linear_logp(*case.leaves()[:2], case.targets, **options)
        return any(len(shape) == 2 and shape[0] == 4 and shape[1] >= 700 for shape in shapes)

    assert keeps_logits() and keeps_logits(memory_budget=logits_bytes) and keeps_logits(mode="fast", memory_budget=0)
    assert not keeps_logits(memory_budget=logits_bytes - 1) and not keeps_logits(mode="lean")


def test_autocast_casts_like_linear(device):
    case = make_case(device, tokens=5)
    with torch.autocast(device, BF16):
        results = run(replace(case, weight=case.weight.float()))
    assert all(torch.equal(results[name].float(), value.float()) for name, value in run(case).items())


@modes
def test_same_input_same_bits(device, mode):
    case = make_case(device, tokens=9, bias=True, entropy=True)
    case.targets %= 3
    first, second = run(case, mode=mode), run(case, mode=mode)
    assert all(torch.equal(first[name], second[name]) for name in first)
