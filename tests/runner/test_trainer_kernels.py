"""The trainer's own GPU kernels against PyTorch: on a GPU, or else in Triton's interpreter, which has no bf16."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from tests.kernels.test_ahead_of_time import CARDS, compile_instead_of_launching
from tests.runner.test_attention import passes_and_mask
from tests.support.models import tiny_model
from tests.support.samples import MOE, copied, made_up_samples
from tests.support.trainers import trainer_for
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from rollcall_runner.rollout.vllm import decode_attention, sampler
from rollcall_runner.training.gpu import adam, attention, experts, short_convolution, weight_grads
from rollcall_runner.training.gpu.residual_norm import NormAndResidual
from rollcall_runner.training.model import attention_passes, fusing
from rollcall_runner.training.model.attention import attend
from rollcall_runner.training.model.delta_net import convolved

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.01) if ON_GPU else ("cpu", torch.float32, 1e-5)
GROUP = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
can_run = pytest.mark.skipif(not (ON_GPU or triton.knobs.runtime.interpret), reason="needs a GPU, or the interpreter")


def distance(ours, exact):
    return float((ours.double() - exact).norm() / exact.norm())


def results(function, inputs, gradients, dtype):
    inputs = [each.to(DEVICE, dtype, copy=True).requires_grad_() for each in inputs]
    outputs = function(*inputs)
    of_inputs = torch.autograd.grad(outputs, inputs, [each.to(DEVICE, dtype) for each in gradients])
    return [*(each.detach() for each in outputs), *of_inputs]


def assert_near(ours, exact, inputs, gradients):
    inputs, gradients = ([each.to(DTYPE) for each in tensors] for tensors in (inputs, gradients))
    pairs = zip(results(ours, inputs, gradients, DTYPE), results(exact, inputs, gradients, torch.float64), strict=True)
    assert max(distance(*pair) for pair in pairs) < TOLERANCE


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    torch.manual_seed(0)
    if not ON_GPU:
        monkeypatch.setattr(adam, "_PROGRAMS", 2)
        monkeypatch.setattr("rollcall_runner.training.gpu.residual_norm._PROGRAMS", 4)
        monkeypatch.setattr(short_convolution, "_PROGRAMS", 2)


@pytest.fixture
def as_on_hopper(monkeypatch):
    monkeypatch.setattr(attention, "takes", lambda _: True)
    monkeypatch.setattr(attention_passes, "has_flash", lambda _: True)
    monkeypatch.setattr("rollcall_runner.training.model.attention.has_flash", lambda _: True)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="they run on the GPU")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-8000:] + done.stderr[-2000:]


@can_run
@pytest.mark.parametrize("enough_programs", [0, 10**6], ids=["heads-together", "heads-apart"])
@pytest.mark.parametrize("case", [([1, 260, 128, 7], []), ([130, 64, 1, 140, 3, 20], [[2, 3], [4]])], ids=str)
def test_attention_is_that_of_a_dense_mask(monkeypatch, as_on_hopper, case, enough_programs):
    monkeypatch.setattr(attention, "_ENOUGH_PROGRAMS", enough_programs)
    passes, mask = passes_and_mask(*case, None, torch.device(DEVICE))
    *states, gradient = (torch.randn(len(mask), heads, 128 if ON_GPU else 16) for heads in (4, 2, 2, 4))

    def dense(*inputs):
        by_head = (each.transpose(0, 1) for each in inputs)
        return [scaled_dot_product_attention(*by_head, attn_mask=mask, enable_gqa=True).transpose(0, 1)]

    assert_near(lambda *inputs: [attend(*inputs, passes)], dense, states, [gradient])


@can_run
@pytest.mark.parametrize("tokens", [1, 1030 if ON_GPU else 9])
def test_the_norm_adds_the_residuals_gradient(tokens):
    states, *gradients = torch.randn(3, tokens, 1, 960)
    assert_near(
        lambda x, weight: NormAndResidual.apply(x, weight, 0.1),
        lambda x, weight: [rms_norm(x, [960], weight, 0.1), x * 1],
        [states, torch.randn(960)],
        gradients,
    )


@can_run
@pytest.mark.parametrize("counts", [[70, 0, 1, 129], [0, 0, 3, 0]], ids=str)
def test_the_experts_gradients_are_added_to_their_buffer(counts):
    shapes = [sum(counts), 144], [4, 136, 144], [sum(counts), 136]
    tokens, weight, gradient = (torch.randn(shape).to(DEVICE, DTYPE) for shape in shapes)
    weight.requires_grad_().main_grad = (before := torch.randn(weight.shape, device=DEVICE)).clone()
    ends = torch.tensor(counts, device=DEVICE).cumsum(0).int()
    (outputs := experts.GroupedLinear.apply(tokens.requires_grad_(), weight, ends)).backward(gradient)

    def each_alone(tokens, weight):
        return [torch.cat([own @ its.T for own, its in zip(tokens.split(counts), weight, strict=True)])]

    exact = results(each_alone, [tokens.detach(), weight.detach()], [gradient], torch.float64)
    assert distance(outputs.detach(), exact[0]) < TOLERANCE and distance(tokens.grad, exact[1]) < TOLERANCE
    assert weight.grad is None and distance(weight.main_grad, before + exact[2]) < 1e-5


@can_run
def test_a_tokens_rows_are_summed():
    rows, chosen = torch.randn(15, 1040).to(DEVICE, DTYPE), torch.randperm(15, device=DEVICE).view(5, 3)
    assert distance(experts.sum_rows(rows, chosen), rows.double()[chosen].sum(1)) < TOLERANCE


@can_run
@pytest.mark.parametrize("values", [1, 2])
def test_the_short_convolution_stops_at_each_run(values):
    size, lengths = (128, [1, 2, 1500, 9]) if ON_GPU else (16, [1, 2, 17, 9])
    sections = size, size, values * size, values * size, values, values
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths]).int()
    inputs = [torch.randn(len(positions), 3, sum(sections)), torch.randn(3 * sum(sections[:3]), 1, 4)]
    assert short_convolution.takes(inputs[1], sections)
    assert_near(
        lambda mixed, taps: short_convolution.ShortConvolution.apply(mixed, positions, taps, sections),
        lambda mixed, taps: convolved(mixed, positions, taps, sections),
        inputs,
        [torch.randn(len(positions), 3, width) for width in (*sections[:4], 2 * values)],
    )


@can_run
def test_the_embeddings_gradient_is_added_to_its_buffer():
    weight, gradient = torch.randn(9, 1040).to(DEVICE, DTYPE), torch.randn(1, 12, 1040).to(DEVICE, DTYPE)
    weight.requires_grad_().main_grad = (before := torch.randn(weight.shape, device=DEVICE)).clone()
    ids = torch.tensor([[8, 3, 3, 0, 3, 3, 5, 3, 3, 0, 3, 1]], device=DEVICE)
    (rows := weight_grads.Embedded.apply(weight, ids)).backward(gradient)
    assert rows.equal(weight[ids]) and weight.grad is None
    assert distance(weight.main_grad, before.double().index_add(0, ids[0], gradient[0].double())) < 1e-6


@can_run
@pytest.mark.parametrize("varies", ["seed", "position"])
def test_tokens_are_drawn_by_their_chances(monkeypatch, varies):
    vocabulary, block, count, calls = (151_936, 2048, 4096, 64) if ON_GPU else (11, 4, 400, 1)
    monkeypatch.setattr(sampler, "_BLOCK", block)
    logits = 2 * torch.randn(vocabulary, device=DEVICE)
    logits[block : 2 * block], logits[-1], logits[1] = -torch.inf, logits.max() + 1, logits.max()
    rows, numbers = logits.expand(count, -1), torch.arange(count * calls, device=DEVICE).view(calls, count)
    drawn = []
    for each in numbers:
        seeds, positions = (each << 32, each * 0) if varies == "seed" else (each * 0 - 7, each)
        drawn.append(sampler.draw(rows, numbers[0], torch.ones(count, device=DEVICE), seeds, positions))
    # Tokens are pooled by their chances, so that the rare ones are judged too.
    chances, order = logits.double().softmax(0).sort()
    pool = torch.empty_like(order).scatter_(0, order, (chances.cumsum(0) * 200).long())
    expected = pool[order].bincount(chances) * numbers.numel()
    found, is_used = pool[torch.cat(drawn)].bincount(minlength=len(expected)), expected > 0
    assert ((found - expected) ** 2 / expected)[is_used].mean() < 1 + 5 * (2 / is_used.sum()) ** 0.5
    assert logits[torch.cat(drawn)].isfinite().all()
    torch.testing.assert_close(sampler.logprobs_of(rows[:9], drawn[0])[:, 0], logits.log_softmax(0)[drawn[0][:9]])


@can_run
def test_at_a_temperature_of_0_the_first_largest_logit_is_drawn():
    logits, requests = torch.randn(3, 5000).to(DEVICE, DTYPE), torch.tensor([1, -1, 0], device=DEVICE)
    logits[:, :2048], logits[:, [2100, 2200, 4999]] = 8.0, 9.0  # the first block has most of the mass
    temperatures, seeds = torch.tensor([1.0, 0.0], device=DEVICE), torch.tensor([5, 6], device=DEVICE)
    greedy, padding, random = sampler.draw(logits, requests, temperatures, seeds, requests * 0).tolist()
    assert greedy == padding == 2100 and random < 2048


@can_run
@pytest.mark.parametrize(
    ("lengths", "heads", "key_heads", "size", "page"),
    [
        ([1, 16, 17, 64, 65, 0, 0], 4, 2, 64, 16),
        ([700, 3, 130], 3, 1, 128, 48),  # so few tokens are cut into chunks
        ([1500, *[5] * 20], 20, 1, 128, 16),
        ([0, 0], 2, 2, 64, 16),
        *[([*range(1, 1100), 30_000, 0], 16, 8, 128, 16)] * ON_GPU,
    ],
    ids=lambda each: str(each)[:12],
)
def test_decoding_attends_to_a_sequences_own_pages(monkeypatch, lengths, heads, key_heads, size, page):
    if not ON_GPU:
        monkeypatch.setattr(decode_attention, "_PROGRAMS", 24)
        monkeypatch.setattr(decode_attention, "_MOST_CHUNKS", 20)
    counts = [-(-length // page) for length in lengths]
    cache = torch.full([sum(counts) + 1, page, key_heads, 2 * size], torch.nan, dtype=DTYPE, device=DEVICE)
    pages = torch.zeros(len(lengths), max(counts) + 3, dtype=torch.int32, device=DEVICE)
    query = 3 * torch.randn(len(lengths), heads + 2, size).to(DEVICE, DTYPE)[:, :heads]
    exact = torch.zeros_like(query, dtype=torch.float64)
    for row, own in enumerate((1 + torch.randperm(sum(counts), device=DEVICE)).split(counts)):
        pages[row, : len(own)], tokens = own, torch.arange(lengths[row], device=DEVICE)
        written = torch.randn(len(tokens), key_heads, 2 * size, dtype=DTYPE, device=DEVICE)
        cache[own[tokens // page], tokens % page] = written
        keys, values = written.double().repeat_interleave(heads // key_heads, 1).transpose(0, 1).chunk(2, -1)
        exact[row] = ((0.1 * query[row, :, None].double() @ keys.mT).softmax(-1) @ values)[:, 0]
    output = torch.full([len(lengths) + 1, heads, size], 7.0, dtype=DTYPE, device=DEVICE)
    plan = decode_attention.Plan.of(pages.new_tensor(lengths), key_heads)
    decode_attention.attend(query, cache.transpose(1, 2), pages, plan, 0.1, output)
    assert ((output[:-1] - exact).norm(dim=-1) <= TOLERANCE * exact.norm(dim=-1)).all() and (output[-1] == 7).all()


def test_only_neighbours_in_one_buffer_are_joined_for_the_norm():
    one, other = torch.arange(10.0), torch.arange(10.0, 14.0)
    joined = adam._joined([one[3:5], one[6:9], other[:2], one[:3], one[9:], other[2:3]])
    assert sorted(each.tolist() for each in joined) == [[0, 1, 2, 3, 4], [6, 7, 8, 9], [10, 11, 12]]


@can_run
@pytest.mark.parametrize("offset", [0, 3], ids=["aligned", "unaligned"])
def test_adam_takes_pytorchs_steps(offset):
    sizes = [1, 2048, 2**21 + 5 if ON_GPU else 7000]
    theirs = [torch.randn(size, device=DEVICE) for size in sizes]
    reference = torch.optim.AdamW(theirs, **GROUP)
    whole = [torch.full([size + 16], 7.0, dtype=torch.bfloat16, device=DEVICE) for size in sizes]
    rows = [
        (torch.empty(len(each) + offset, device=DEVICE)[offset:], each.clone(), each * 0, each * 0, its[offset:])
        for each, its in zip(theirs, whole, strict=True)
    ]
    for count in (1, 2, 3):
        for each, (gradient, *_) in zip(theirs, rows, strict=True):
            each.grad = gradient.normal_() * 10.0**-count
        reference.step()
        adam.update(rows, GROUP, count, 10.0**-count)
    for each, (_, master, mean, square, weights) in zip(theirs, rows, strict=True):
        torch.testing.assert_close(master, each, atol=1e-6, rtol=1e-6)
        assert distance(mean, reference.state[each]["exp_avg"]) < 1e-5
        assert distance(square, reference.state[each]["exp_avg_sq"]) < 1e-5
        rounding = 0 if ON_GPU else 2**-7  # the interpreter rounds towards zero
        torch.testing.assert_close(weights[: len(each)], master.bfloat16(), atol=0, rtol=rounding)
        assert (weights[len(each) :] == 7).all()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"grad_dtype": "bf16", "max_grad_norm": 1e-3}, {"lora": {"rank": 2}}], ids=str)
def test_the_fused_step_is_megatrons(tmp_path, changes):
    folder = tiny_model(tmp_path, "qwen3_moe", **MOE)
    trainers = [trainer_for(folder, torch.bfloat16, weight_decay=0.1, **changes) for _ in range(2)]
    start = copied(trainers[0].weights())
    trainers[0].optimizer._fused, trainers[1].optimizer._fused = adam.FusedAdam(trainers[0].optimizer._adam), None
    norms = [trainer.update(made_up_samples())["train/grad_norm"] for trainer in trainers]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    for ours, theirs in zip(*(trainer.optimizer.flat_states() for trainer in trainers), strict=True):
        torch.testing.assert_close(ours[2], theirs[2], atol=1e-7, rtol=1e-3)
    assert {int(each) for each in trainers[0].optimizer.step_counters()} == {1}
    for parameter, first, tensors in trainers[0].optimizer.flat_states():
        assert parameter.flatten()[first:].equal(tensors["weight"].bfloat16())
    assert any(not weight.equal(start[name]) for name, weight in copied(trainers[0].weights()).items())


@pytest.mark.slow
def test_only_the_tokens_are_dynamic_in_a_fused_function(monkeypatch):
    shapes, compile_ = [], torch.compile

    def backend(graph, inputs):
        (states,) = (node.meta["example_value"] for node in graph.graph.nodes if node.name == "l_states_")
        shapes.append([size if isinstance(size, int) else None for size in states.shape])
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    function = fusing._compiled(lambda states: states.square().sum(1))
    for shape in [(5, 16), (9, 16), (7, 32), (11, 32), (12, 16)]:
        torch._dynamo.maybe_mark_dynamic(states := torch.ones(shape), 0)
        function(states)
    assert shapes == [[None, 16], [None, 32]]


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="they run on the GPU")
def test_they_compile_for_hopper_once_for_any_token_count(monkeypatch, as_on_hopper):
    compiled = compile_instead_of_launching(monkeypatch, "sm90", None)

    def kernels_for(*case):
        compiled.clear()
        passes, mask = passes_and_mask(*case, None, torch.device("cpu"))
        states = [torch.zeros(len(mask), heads, 128, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
        NormAndResidual.apply(attend(*states, passes), torch.ones(128).bfloat16(), 1e-6)[0].sum().backward()
        adam.update([(*(torch.zeros(len(mask)) for _ in range(4)), torch.zeros(len(mask)).bfloat16())], GROUP, 1, 1.0)
        sections, taps = (128, 128, 256, 256, 2, 2), torch.zeros(1024, 1, 4).bfloat16()
        mixed, numbers = torch.zeros(len(mask), 2, 772).bfloat16().requires_grad_(), torch.arange(len(mask))
        short_convolution.ShortConvolution.apply(mixed, numbers.int(), taps, sections)[0].sum().backward()
        logits = torch.zeros(len(mask), 5008)
        sampler.logprobs_of(logits, sampler.draw(logits, numbers.int(), logits[0], numbers, numbers))
        plan, cache = decode_attention.Plan.of(numbers.int(), 2), torch.zeros(4, 2, 16, 256).bfloat16()
        decode_attention.attend(states[0], cache, torch.zeros(len(mask), 8).int(), plan, 0.1, states[0])
        return set(compiled)

    kernels = kernels_for([16], [])
    assert {each.name for each in kernels if "wgmma" in each.asm["ptx"]} == {"_forward", "_to_queries", "_to_keys"}
    assert all(each.metadata.shared <= CARDS["sm90"][1] for each in kernels)
    assert kernels_for([1], []) == kernels_for([33, 1, 200], [[1, 2]]) == kernels
